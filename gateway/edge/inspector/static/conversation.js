// The conversation, as a tree: a branch or a retry adds a version to its turn, and each version has its own sequel.

export class Conversation {
  #start = { next: null };

  /** The turns on the chosen path. A turn is { text, versions, version }; a version is { answers, next }. */
  get turns() {
    const turns = [];
    for (let turn = this.#start.next; turn; turn = turn.version.next) turns.push(turn);
    return turns;
  }

  clear() {
    this.#start.next = null;
  }

  addTurn(text, answers) {
    const turn = { text, versions: [] };
    this.addVersion(turn, answers);
    (this.turns.at(-1)?.version ?? this.#start).next = turn;
  }

  addVersion(turn, answers) {
    turn.version = { answers, next: null };
    turn.versions.push(turn.version);
  }

  /** What the model on one side is given for `text`, after all the turns or those before `turn`. */
  input(text, side, { raw, system }, turn) {
    if (raw) return { prompt: text };
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const earlier of this.turns) {
      if (earlier === turn) break;
      const { input, content } = earlier.version.answers[side] ?? earlier.version.answers[0];
      // Many templates refuse turns that do not alternate, so a message that got no answer is left out.
      if (input.messages && content) messages.push({ role: "user", content: earlier.text }, { role: "assistant", content });
    }
    return { messages: [...messages, { role: "user", content: text }] };
  }
}
