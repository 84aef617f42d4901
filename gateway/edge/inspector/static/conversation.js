// The conversation, as a tree: a branch, a retry or an edit adds a version to its turn, and each has its own sequel.

export class Conversation {
  #start = { next: null };

  /** The turns on the chosen path. A turn is { versions, version }; a version is { text, answers, next }. */
  get turns() {
    return turnsAfter(this.#start);
  }

  clear() {
    this.#start.next = null;
  }

  addTurn(text, answers) {
    const turn = { versions: [] };
    this.addVersion(turn, text, answers);
    (this.turns.at(-1)?.version ?? this.#start).next = turn;
  }

  /** An earlier try at the same text that came to nothing makes way for it. */
  addVersion(turn, text, answers) {
    const worthKeeping = (old) => old.text !== text || old.next || old.answers.some(({ strip }) => strip.tokens.length);
    turn.version = { text, answers, next: null };
    turn.versions = [...turn.versions.filter(worthKeeping), turn.version];
  }

  /** A { model, input } for each model: what it is given for `text`, after all the turns or those before `turn`. */
  prompts(text, { models, raw, system }, turn) {
    const earlier = turn ? this.turns.slice(0, this.turns.indexOf(turn)) : this.turns;
    return models.map((model, side) => {
      const messages = [
        ...(system ? [{ role: "system", content: system }] : []),
        ...earlier.flatMap(({ version }) => exchange(version, model, side)),
        { role: "user", content: text },
      ];
      return { model, input: raw ? { prompt: text } : { messages } };
    });
  }
}

export function turnsAfter(version) {
  const turns = [];
  for (let turn = version.next; turn; turn = turn.version.next) turns.push(turn);
  return turns;
}

/** A model is told its own answer. One that joined later takes over the answer on its side. */
function exchange({ text, answers }, model, side) {
  const onItsSide = answers[side] ?? answers[0];
  const { input, content } = [onItsSide, ...answers].find((answer) => answer.model === model) ?? onItsSide;
  // Many templates refuse turns that do not alternate, so a message that got no answer is left out.
  return input.messages && content ? [{ role: "user", content: text }, { role: "assistant", content }] : [];
}
