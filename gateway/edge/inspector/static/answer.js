// One model's answer: how it is generated, or branched from another, and what was measured meanwhile.

import { stream } from "./api.js";
import { Strip } from "./strip.js";
import { endOfTurn, generation, tokenize, tokensOf } from "./wire.js";

const END_OF_THOUGHT = "</think>";

/** It sends a "change" event whenever there is more to show. */
export class Answer extends EventTarget {
  state = "waiting"; // then "streaming", then "stop", "length", "stopped" or "failed"
  error = null;
  request = null;
  totalLogprob = 0;
  timeToFirstToken = null;
  tokensPerSecond = null;
  #promptIds = null;
  #thinking = false;
  #answerStart = 0; // where the reasoning ends in the text

  /** `input` is { messages } or { prompt }. `choose(answer, position, alternative)` is called to branch. */
  constructor(model, input, choose) {
    super();
    Object.assign(this, { model, input });
    this.strip = new Strip((position, alternative) => choose(this, position, alternative));
  }

  get busy() {
    return this.state === "waiting" || this.state === "streaming";
  }

  /** What later turns are told that the model said. */
  get content() {
    if (this.#thinking) return "";
    return this.#answerStart ? this.strip.text.slice(this.#answerStart).trimStart() : this.strip.text;
  }

  generate(settings, signal) {
    return this.#attempt(signal, () => this.#read(generation(this.model, this.input, settings), signal));
  }

  /** Keep `parent`'s first tokens, add `alternative` if there is one, and go on. Ids are sent, never text. */
  branch(parent, position, alternative, settings, signal) {
    this.#promptIds = parent.#promptIds;
    const replaced = parent.strip.tokens[position];
    for (const token of parent.strip.tokens.slice(0, position)) this.#add(token, token.thought);
    return this.#attempt(signal, async () => {
      const end = this.input.messages && (await endOfTurn(this.model, signal));
      if (alternative) {
        if (alternative.id === end) return "stop";
        const [token] = await tokenize(this.model, { prompt: [alternative.id] }, signal);
        this.#add({ ...token, logprob: alternative.logprob, alternatives: replaced.alternatives, chosen: true });
      }
      const prompt = [...this.#promptIds, ...this.strip.tokens.map((token) => token.id)];
      const input = { prompt, ...(end !== undefined && { stop_token_ids: [end] }) };
      return this.#read(generation(this.model, input, settings), signal);
    });
  }

  async #attempt(signal, work) {
    try {
      this.state = await work();
    } catch (error) {
      this.state = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) this.error = error;
    }
    this.dispatchEvent(new Event("change"));
  }

  async #read(request, signal) {
    this.request = request;
    const sent = performance.now();
    let first = null; // when tokens first came, and how many there then were
    let finish = null;
    for await (const chunk of stream(request.path, request.body, signal)) {
      const [choice] = chunk.choices;
      this.#promptIds ??= chunk.prompt_token_ids ?? choice.prompt_token_ids;
      finish ??= choice.finish_reason;
      const tokens = tokensOf(choice);
      if (!tokens.length) continue;
      for (const token of tokens) this.#add(token, Boolean(choice.delta?.reasoning_content));
      const now = { time: performance.now(), count: this.strip.tokens.length };
      first ??= now;
      this.timeToFirstToken = first.time - sent;
      if (now.time > first.time) this.tokensPerSecond = (1000 * (now.count - first.count)) / (now.time - first.time);
      this.state = "streaming";
      this.dispatchEvent(new Event("change"));
    }
    return finish;
  }

  #add(token, thought = false) {
    this.#thinking ||= thought && !this.#answerStart;
    const searched = Math.max(0, this.strip.text.length - END_OF_THOUGHT.length);
    this.strip.append({ ...token, thought: this.#thinking });
    this.totalLogprob += token.logprob;
    const end = this.#thinking ? this.strip.text.indexOf(END_OF_THOUGHT, searched) : -1;
    if (end >= 0) {
      this.#thinking = false;
      this.#answerStart = end + END_OF_THOUGHT.length;
    }
  }
}
