// Stacked bars of tokens over time. The table beside them has the same figures, so colour only helps.

import { make } from "./dom.js";
import { utc, whole } from "./format.js";
import { table } from "./panes.js";

const COLOURS = 6; // the largest groups have one each, and the rest share grey

/** `points` are `{ at, name, tokens }`, where `at` is one of `starts`. */
export function chart(starts, points) {
  if (!points.length) return [make("p.note", {}, "No tokens were used in this time.")];
  const totals = [...sumBy(points, ({ name }) => name)].sort(([, one], [, other]) => other - one);
  const colourOf = new Map(totals.map(([name], rank) => [name, Math.min(rank, COLOURS)]));
  const highest = Math.max(...sumBy(points, ({ at }) => at).values());
  const byStart = Map.groupBy(points, ({ at }) => at);

  const bar = (at) => {
    const parts = [...sumBy(byStart.get(at) ?? [], ({ name }) => colourOf.get(name))].sort(([one], [other]) => one - other);
    const tokens = parts.reduce((sum, [, more]) => sum + more, 0);
    const title = `${utc(at)}: ${whole(tokens)} tokens`;
    return make("div.bar", { title }, ...parts.map(([colour, size]) => block(colour, size / highest)));
  };
  const row = ([name, tokens]) => [make("span", {}, make(`i.colour-${colourOf.get(name)}`), name), whole(tokens)];
  return [
    make("p.note", {}, `The highest bar is ${whole(highest)} tokens, of prompts and answers together.`),
    make("div.bars", { role: "img", ariaLabel: "Tokens over time" }, ...starts.map(bar)),
    make("p.axis.note", {}, make("span", {}, utc(starts[0])), make("span", {}, utc(starts.at(-1)))),
    table("Tokens in all", ["Group", "Tokens"], totals.map(row)),
  ];
}

function block(colour, share) {
  const element = make(`div.colour-${colour}`);
  element.style.height = `${100 * share}%`;
  return element;
}

function sumBy(points, groupOf) {
  const sums = new Map();
  for (const point of points) sums.set(groupOf(point), (sums.get(groupOf(point)) ?? 0) + point.tokens);
  return sums;
}
