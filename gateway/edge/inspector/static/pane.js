// The box around an answer: its model, state, figures and buttons.

import { copy } from "./clipboard.js";
import { errorBox, make, smallButton } from "./dom.js";
import { counted, duration, figure, perplexity } from "./format.js";
import { asCurl, asPython } from "./snippets.js";

const STATES = {
  waiting: "waiting for the first token",
  streaming: "generating",
  stop: "finished",
  length: "reached max tokens",
  stopped: "stopped",
  failed: "failed",
};

export function pane(model, status, strip, ...footer) {
  const heading = make("header", {}, make("h2", { title: model }, model), status);
  return make("article.pane", { tabIndex: -1 }, heading, strip.element, make("footer", {}, ...footer));
}

/** `carryOn()` continues an answer that was cut short. */
export function answerPane(answer, carryOn) {
  const status = make("span.status", { role: "status" });
  const figures = make("span.figures");
  const more = smallButton("Continue", carryOn);
  const copiers = Object.entries({ curl: asCurl, Python: asPython }).map(([language, write]) =>
    smallButton(`Copy as ${language}`, (event) => copy(write(answer.request), event.target)),
  );
  const element = pane(answer.model, status, answer.strip, figures, make("span.actions", {}, more, ...copiers));

  function update() {
    element.ariaBusy = String(answer.busy);
    if (status.textContent !== STATES[answer.state]) status.textContent = STATES[answer.state];
    figures.replaceChildren(...figuresOf(answer));
    more.hidden = answer.busy || answer.state === "stop" || !answer.strip.tokens.length;
    for (const button of copiers) button.hidden = !answer.request;
    if (answer.error) answer.strip.element.after(explain(answer));
  }
  answer.addEventListener("change", update);
  update();
  return element;
}

function figuresOf({ strip, totalLogprob, timeToFirstToken, tokensPerSecond }) {
  const count = strip.tokens.length;
  return [
    count && counted(count, "token"),
    timeToFirstToken && figure(duration(timeToFirstToken), "to first token"),
    tokensPerSecond && figure(tokensPerSecond.toFixed(1), "tokens/s"),
    count && figure(perplexity(totalLogprob, count), "perplexity"),
  ].filter(Boolean);
}

function explain({ error, timeToFirstToken }) {
  if (error.message.includes("no chat template")) {
    return errorBox("Tick “Raw prompt” in the settings to use this model.", error.message);
  }
  return errorBox(timeToFirstToken ? "The answer broke off:" : "The request failed:", error.message);
}
