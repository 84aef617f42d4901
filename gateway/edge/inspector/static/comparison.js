// Two answers side by side: marks their first difference, and says how far their logprobs part before it.

import { make } from "./dom.js";

/** The line under the pair. It follows both answers until `signal` aborts. */
export function compare(left, right, signal) {
  const element = make("p.verdict");
  const [a, b] = [left.strip, right.strip];
  let bytes = 0; // that both answers begin with
  let tokens = 0; // likewise
  let gap = 0;
  let settled = false;

  function update() {
    if (settled) return;
    while (bytes < a.bytes.length && a.bytes[bytes] === b.bytes[bytes]) bytes++;
    for (; tokens < a.tokens.length && a.tokens[tokens].name === b.tokens[tokens]?.name; tokens++) {
      gap = Math.max(gap, Math.abs(a.tokens[tokens].logprob - b.tokens[tokens].logprob));
    }
    // An answer that ended by itself differs from one that goes on. One that was cut short does not.
    const goesOn = [a, b].map((strip) => strip.bytes.length > bytes);
    const ended = [left, right].map((answer) => answer.state === "stop");
    settled = goesOn.includes(true) && [0, 1].every((side) => goesOn[side] || ended[side]);

    const positions = [a, b].map((strip) => (settled ? strip.positionAt(bytes) : -1));
    a.markDifference(positions[0]);
    b.markDifference(positions[1]);
    const same = ended.includes(false) ? "No difference so far." : "The answers are the same.";
    const verdict = settled ? `First difference at ${where(...positions)}.` : same;
    const shared = tokens === 1 ? "the token" : `the ${tokens} tokens`;
    const detail = ` Over ${shared} in common, logprobs differ by at most ${Number(gap.toPrecision(2))}.`;
    element.replaceChildren(make("strong", {}, verdict), tokens ? detail : "");
    element.hidden = !settled && !bytes;
  }
  for (const answer of [left, right]) answer.addEventListener("change", update, { signal });
  update();
  return element;
}

/** Two models may split the same text differently. An answer that has ended by then has the position -1. */
function where(first, second) {
  if (first === second) return `token ${first + 1}`;
  const place = (position, which) => position >= 0 && `token ${position + 1} of the ${which} answer`;
  return [place(first, "first"), place(second, "second")].filter(Boolean).join(" and ");
}
