// The chat view: sends, branches and retries, and shows the conversation's chosen path.

import { Answer } from "./answer.js";
import { card } from "./card.js";
import { compare } from "./comparison.js";
import { byId, emptyState, make, smallButton } from "./dom.js";
import { answerPane } from "./pane.js";
import { checkedSettings } from "./settings.js";

const EXAMPLES = ["What is the capital of France?", "Name a colour.", "Write a haiku about rain."];

/** It sends a "change" event when answers start and end. */
export class Chat extends EventTarget {
  #conversation;
  #panes = new WeakMap(); // by answer: a pane is built once, and moved when the view changes
  #running = new Map(); // from answer to its AbortController
  #shown = new AbortController(); // ends the listeners of the view as last drawn

  constructor(conversation) {
    super();
    this.#conversation = conversation;
    this.#draw();
  }

  get busy() {
    return this.#running.size > 0;
  }

  /** Whether it was sent. */
  send(text) {
    const settings = checkedSettings();
    if (!settings || this.busy) return false;
    this.#conversation.addTurn(text, this.#ask(text, settings));
    this.#draw();
    return true;
  }

  stop() {
    for (const controller of this.#running.values()) controller.abort();
  }

  clear() {
    this.stop();
    this.#conversation.clear();
    this.#draw();
  }

  #retry(turn) {
    const settings = checkedSettings();
    if (!settings) return;
    this.stop();
    this.#conversation.addVersion(turn, this.#ask(turn.text, settings, turn));
    this.#draw();
  }

  #branch(parent, position, alternative) {
    const settings = checkedSettings();
    if (!settings) return;
    const turn = this.#conversation.turns.find(({ version }) => version.answers.includes(parent));
    const kept = turn.version.answers.filter((answer) => answer !== parent);
    for (const [answer, controller] of this.#running) if (!kept.includes(answer)) controller.abort();
    const child = this.#start(parent.model, parent.input, (answer, signal) =>
      answer.branch(parent, position, alternative, settings, signal),
    );
    this.#conversation.addVersion(turn, turn.version.answers.map((answer) => (answer === parent ? child : answer)));
    this.#draw();
    this.#panes.get(child).focus({ preventScroll: true });
  }

  #ask(text, settings, turn) {
    return settings.models.map((model, side) => {
      const input = this.#conversation.input(text, side, settings, turn);
      return this.#start(model, input, (answer, signal) => answer.generate(settings, signal));
    });
  }

  #start(model, input, work) {
    const answer = new Answer(model, input, (...choice) => this.#branch(...choice));
    const controller = new AbortController();
    this.#running.set(answer, controller);
    work(answer, controller.signal).then(() => {
      this.#running.delete(answer);
      this.dispatchEvent(new Event("change"));
    });
    this.#panes.set(answer, answerPane(answer, () => this.#branch(answer, answer.strip.tokens.length, null)));
    this.dispatchEvent(new Event("change"));
    return answer;
  }

  #draw() {
    card.close();
    this.#shown.abort();
    this.#shown = new AbortController();
    const turns = this.#conversation.turns.map((turn) => this.#turn(turn));
    byId("chat").replaceChildren(...(turns.length ? turns : [this.#welcome()]));
  }

  #turn(turn) {
    const { answers } = turn.version;
    const retry = smallButton("Retry", () => this.#retry(turn), { title: "Ask again with the settings as they now are" });
    const text = make("p", { dir: "auto" }, turn.text);
    return make(
      "div.turn",
      {},
      make("div.asked", {}, make("h2", {}, "You"), text, turn.versions.length > 1 && this.#versions(turn), retry),
      make("div.columns", {}, ...answers.map((answer) => this.#panes.get(answer))),
      answers.length === 2 && compare(...answers, this.#shown.signal),
    );
  }

  #versions(turn) {
    const position = turn.versions.indexOf(turn.version);
    const step = (sign, ariaLabel, version) => {
      const show = () => {
        turn.version = version;
        this.#draw();
        this.#panes.get(version.answers[0]).focus({ preventScroll: true });
      };
      return smallButton(sign, show, { ariaLabel, disabled: !version });
    };
    return make(
      "span.versions",
      {},
      step("←", "Earlier version", turn.versions[position - 1]),
      `version ${position + 1} of ${turn.versions.length}`,
      step("→", "Later version", turn.versions[position + 1]),
    );
  }

  #welcome() {
    return emptyState(
      "See the tokens",
      "Each token of an answer is shaded by how surprising the model found it. " +
        "Point at one to see what else it might have said, and choose an alternative to go on from there.",
      ...EXAMPLES.map((text) => make("button", { onclick: () => this.send(text) }, text)),
    );
  }
}
