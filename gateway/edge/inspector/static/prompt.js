// The prompt view: the tokens that each model is given, shaded by how well it would have predicted them.

import { advice } from "./advice.js";
import { card } from "./card.js";
import { hasImages } from "./conversation.js";
import { byId, emptyState, errorBox, make, setChildren, smallButton } from "./dom.js";
import { counted, figure, perplexity } from "./format.js";
import { Strip } from "./strip.js";
import { score, tokenize } from "./wire.js";

/** One side of the view. What it shows stays until there is something newer, so the reader keeps their place. */
class PromptPane {
  #name = make("h2");
  #status = make("span.status", { role: "status" });
  #remarks = make("div.remarks");
  #strip = new Strip();
  #figures = make("span.figures");
  #loading = new AbortController();
  #asked = null; // as JSON, unless it failed or was cancelled
  element = make(
    "article.pane",
    { tabIndex: -1 },
    make("header", {}, this.#name, this.#status, this.#remarks),
    this.#strip.element,
    make("footer", {}, this.#figures),
  );

  async show(prompt, alternatives) {
    const asked = JSON.stringify([prompt, alternatives]);
    if (asked === this.#asked) return;
    this.cancel();
    const { signal } = (this.#loading = new AbortController());
    this.#asked = asked;
    this.#name.textContent = this.#name.title = prompt.model;
    this.element.ariaBusy = "true";
    let tokens = null;
    try {
      tokens = await this.#render(prompt, signal);
      if (hasImages(prompt.input)) this.#leaveUnshaded();
      else await this.#shade(prompt.model, tokens, alternatives, signal);
    } catch (error) {
      if (signal.aborted) return;
      this.#fail(error, Boolean(tokens), () => this.show(prompt, alternatives));
    }
    this.element.ariaBusy = "false";
  }

  cancel() {
    this.#loading.abort();
    this.#asked = null;
  }

  async #render({ model, input }, signal) {
    this.#status.textContent = "rendering";
    const tokens = await tokenize(model, input, signal);
    const controls = tokens.filter((token) => token.control);
    this.#draw(tokens);
    this.#figures.replaceChildren(counted(tokens.length, "token"), counted(controls.length, "control token"));
    return tokens;
  }

  async #shade(model, tokens, alternatives, signal) {
    this.#status.textContent = "scoring";
    const scores = await score(model, tokens, alternatives, signal);
    this.#draw(tokens.map((token, i) => ({ ...token, ...scores[i] })));
    const total = scores.slice(1).reduce((sum, { logprob }) => sum + logprob, 0); // nothing predicts the first
    if (tokens.length > 1) this.#figures.append(figure(perplexity(total, tokens.length - 1), "perplexity"));
    this.#status.textContent = "scored";
    this.#remarks.replaceChildren();
  }

  #leaveUnshaded() {
    this.#status.textContent = "not scored";
    this.#remarks.replaceChildren(make("p.note", {}, "A prompt with an image has no logprobs, so it is not shaded."));
  }

  #fail(error, rendered, again) {
    this.#asked = null;
    this.#status.textContent = rendered ? "not scored" : "failed";
    if (!rendered) {
      this.#draw([]);
      this.#figures.replaceChildren();
    }
    const title = rendered ? "These tokens are not shaded:" : "The prompt cannot be rendered:";
    const retry = smallButton("Try again", () => {
      this.element.focus({ preventScroll: true });
      again();
    });
    const cause = error.message.replace(/^echo: /, "");
    this.#remarks.replaceChildren(errorBox(title, cause, advice(error), error.status !== 400 && retry));
  }

  #draw(tokens) {
    const strip = new Strip();
    for (const token of tokens) strip.append(token);
    if (this.#strip.element.querySelector(".shown")) card.close();
    this.#strip.element.replaceWith(strip.element);
    this.#strip = strip;
  }
}

const HELP = "Type a message below to see it in the model's template, token by token, before you send it.";
const panes = [];
const heading = make("p.note");
const columns = make("div.columns");
const view = make("div.turn", {}, heading, columns);

/** `prompts` are { model, input }. `caption` says which they are. */
export function showPrompts(prompts, caption, alternatives) {
  for (const pane of panes.splice(prompts.length)) pane.cancel();
  prompts.forEach((prompt, side) => (panes[side] ??= new PromptPane()).show(prompt, alternatives));
  heading.textContent = caption;
  setChildren(columns, panes.map((pane) => pane.element));
  setChildren(byId("prompt"), [panes.length ? view : emptyState("What the model is given", HELP)]);
}
