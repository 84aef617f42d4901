// The prompt view: the tokens that each model is given, shaded by how well it would have predicted them.

import { card } from "./card.js";
import { byId, emptyState, errorBox, make } from "./dom.js";
import { counted, figure, perplexity } from "./format.js";
import { pane } from "./pane.js";
import { Strip } from "./strip.js";
import { score, tokenize } from "./wire.js";

let loading = new AbortController();

/** `subjects` are { model, input }. `caption` says which prompt it is. */
export function showPrompts(subjects, caption, alternatives) {
  loading.abort();
  loading = new AbortController();
  card.close();
  if (!subjects.length) {
    const help = "Type a message below to see it in the model's template, token by token, before you send it.";
    return byId("prompt").replaceChildren(emptyState("What the model is given", help));
  }
  const panes = subjects.map((subject) => promptPane(subject, alternatives, loading.signal));
  const turn = make("div.turn", {}, make("p.verdict", {}, caption), make("div.columns", {}, ...panes));
  byId("prompt").replaceChildren(turn);
}

function promptPane({ model, input }, alternatives, signal) {
  const status = make("span.status", { role: "status" }, "rendering");
  const figures = make("span.figures");
  let strip = new Strip();
  const element = pane(model, status, strip, figures);

  function show(tokens) {
    const earlier = strip.element;
    strip = new Strip();
    for (const token of tokens) strip.append(token);
    card.close();
    earlier.replaceWith(strip.element);
  }

  async function load() {
    const tokens = await tokenize(model, input, signal);
    show(tokens);
    figures.append(counted(tokens.length, "token"), counted(tokens.filter((t) => t.control).length, "control token"));
    status.textContent = "scoring";
    const scores = await score(model, tokens, alternatives, signal);
    show(tokens.map((token, i) => ({ ...token, ...scores[i] })));
    const total = scores.slice(1).reduce((sum, { logprob }) => sum + logprob, 0); // nothing predicts the first
    if (tokens.length > 1) figures.append(figure(perplexity(total, tokens.length - 1), "perplexity"));
    status.textContent = "scored";
  }

  function fail(error) {
    const rendered = strip.tokens.length > 0;
    status.textContent = rendered ? "not scored" : "failed";
    const cause = error.message.replace(/^echo: /, "");
    strip.element.after(errorBox(rendered ? "These tokens are not shaded:" : "The prompt cannot be rendered:", cause));
  }

  element.ariaBusy = "true";
  load().catch(fail).then(() => (element.ariaBusy = "false"));
  return element;
}
