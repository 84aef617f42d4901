// A request as a command or a program. The key is read from the environment, never written out.

import { apiKey } from "./api.js";

const KEY_VARIABLE = "TOKENWAY_API_KEY";
const LONGEST_ARGUMENT = 30_000; // Linux refuses one of 128 KiB, which an image soon fills
const EXTRA_FIELDS = ["top_k", "min_p", "stop_token_ids", "return_token_ids"]; // not arguments of OpenAI's client

const absolute = (path) => new URL(path, location.origin + location.pathname).href;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** What the user has to know before running a snippet. */
export const keyNote = () => (apiKey.get() ? `Set ${KEY_VARIABLE} to your key before you run the snippet.` : "");

export function asCurl({ path, body }) {
  const fields = Object.entries(body).map(([name, value]) => `  "${name}": ${JSON.stringify(value)}`);
  const json = `{\n${fields.join(",\n")}\n}`;
  return [
    `curl --no-buffer ${shellQuoted(absolute(path))}`,
    ...(apiKey.get() ? [`-H "authorization: Bearer \${${KEY_VARIABLE}:?set it to your API key}"`] : []),
    "-H 'content-type: application/json'",
    json.length > LONGEST_ARGUMENT ? `--data-binary @- <<'JSON'\n${json}\nJSON` : `--data-raw ${shellQuoted(json)}`,
  ].join(" \\\n  ");
}

export function asPython({ path, body }) {
  const fields = Object.entries(body);
  const extra = Object.fromEntries(fields.filter(([name]) => EXTRA_FIELDS.includes(name)));
  const given = [...fields.filter(([name]) => !(name in extra)), ["extra_body", extra]];
  const key = apiKey.get() ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  return [
    ...(apiKey.get() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${python(absolute("v1"))}, api_key=${key})`,
    `stream = client.${path.split("/").slice(1).join(".")}.create(`,
    ...given.map(([name, value]) => `    ${name}=${python(value)},`),
    ")",
    "for chunk in stream:",
    `    print(chunk.choices[0].${body.messages ? 'delta.content or ""' : "text"}, end="", flush=True)`,
    "",
  ].join("\n");
}

/** Every string and number that JSON.stringify writes means the same in Python. */
function python(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  return `{${Object.entries(value).map((pair) => pair.map(python).join(": ")).join(", ")}}`;
}
