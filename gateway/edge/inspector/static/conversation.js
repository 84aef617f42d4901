// The conversation, as a tree: a branch, a retry or an edit adds a version to its turn, and each has its own sequel.

export class Conversation {
  #start = { next: null };

  /**
   * The turns on the chosen path. A turn is { versions, version }, and a version is { message, answers, next }.
   * A message is { text, images }, and an image is { name, url }.
   */
  get turns() {
    return turnsAfter(this.#start);
  }

  clear() {
    this.#start.next = null;
  }

  addTurn(message, answers) {
    const turn = { versions: [] };
    this.addVersion(turn, message, answers);
    (this.turns.at(-1)?.version ?? this.#start).next = turn;
  }

  /** An earlier try at the same text that came to nothing makes way for it. */
  addVersion(turn, message, answers) {
    const worthKeeping = (old) =>
      old.message.text !== message.text || old.next || old.answers.some(({ strip }) => strip.tokens.length);
    turn.version = { message, answers, next: null };
    turn.versions = [...turn.versions.filter(worthKeeping), turn.version];
  }

  /** A { model, input } for each model: what it is given for `message`, after all the turns or those before `turn`. */
  prompts(message, { models, raw, system }, turn) {
    const earlier = turn ? this.turns.slice(0, this.turns.indexOf(turn)) : this.turns;
    return models.map((model, side) => {
      const messages = [
        ...(system ? [{ role: "system", content: system }] : []),
        ...earlier.flatMap(({ version }) => exchange(version, model, side)),
        userMessage(message),
      ];
      return { model, input: raw ? { prompt: message.text } : { messages } };
    });
  }
}

export function turnsAfter(version) {
  const turns = [];
  for (let turn = version.next; turn; turn = turn.version.next) turns.push(turn);
  return turns;
}

/** A model is told its own answer. One that joined later takes over the answer on its side. */
function exchange({ message, answers }, model, side) {
  const onItsSide = answers[side] ?? answers[0];
  const { input, content } = [onItsSide, ...answers].find((answer) => answer.model === model) ?? onItsSide;
  // Many templates refuse turns that do not alternate, so a message that got no answer is left out.
  return input.messages && content ? [userMessage(message), { role: "assistant", content }] : [];
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

/** Token ids do not hold an image, so such an input cannot be scored, branched or continued as ids. */
export const hasImages = ({ messages = [] }) => messages.some(({ content }) => Array.isArray(content));
