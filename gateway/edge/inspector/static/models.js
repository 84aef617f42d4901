// The key, and the lists of the models that it unlocks.

import { apiKey, call } from "./api.js";
import { afterTyping, byId, errorBox, smallButton } from "./dom.js";

const { key, model, rival } = byId("settings").elements;
const chosen = new Map(); // by list: the user's choice, which outlasts a key that may not use it
let seeing = new Set(); // the models that take images
let listing = new AbortController();

export const sees = (name) => seeing.has(name);

/** Calls `listed` after each attempt to list the models. */
export function startModels(listed) {
  const refresh = () => listModels(refresh).then(listed);
  key.value = apiKey.get();
  key.addEventListener("input", () => apiKey.set(key.value));
  key.addEventListener("input", afterTyping(refresh));
  for (const list of [model, rival]) list.onchange = () => chosen.set(list, list.value);
  offer(model, [], "loading…");
  offer(rival, [], "none");
  refresh();
}

async function listModels(again) {
  listing.abort();
  const { signal } = (listing = new AbortController());
  try {
    const { data } = await call("v1/models", null, signal);
    const models = [...new Set(data.map((card) => card.root))]; // an alias is the same model again
    seeing = new Set(data.filter((card) => card.input_modalities?.includes("image")).map((card) => card.root));
    offer(model, models, models.length ? null : "none");
    offer(rival, models, "none");
    notify(models.length ? "" : errorBox("No models.", "This key may not use any."));
  } catch (error) {
    if (signal.aborted) return;
    if (!model.value) offer(model, [], "none");
    notify(explain(error, again));
    if (error.status === 401) askForKey();
  }
}

function explain({ status, message }, again) {
  if (status !== 401) return errorBox("The models cannot be listed:", message, smallButton("Try again", again));
  if (apiKey.get()) return errorBox("The key was refused:", message);
  return errorBox("This gateway needs an API key.", "Enter it in the settings. It stays in this browser tab.");
}

function notify(notice) {
  if (byId("notice").contains(document.activeElement)) byId("composer").elements.message.focus();
  byId("notice").replaceChildren(notice);
}

function askForKey() {
  byId("show-settings").ariaExpanded = "true";
  if (!document.activeElement.value) key.focus(); // never out of a field that the user is typing in
}

function offer(list, models, blank) {
  const options = models.map((name) => new Option(name, name, false, name === chosen.get(list)));
  list.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
}
