// The settings form, with the key and the list of models that it unlocks.

import { apiKey, call } from "./api.js";
import { byId, errorBox } from "./dom.js";

const SAMPLING = ["temperature", "max_tokens", "top_p", "top_k", "min_p", "seed"];
const form = byId("settings");
const fields = form.elements;
const toggle = byId("show-settings");
let listing = new AbortController();

/** The settings, or null once the user has been shown what is wrong with them. Empty fields are left to the server. */
export function checkedSettings() {
  if (!fields.model.value || !form.checkValidity()) {
    toggle.ariaExpanded = "true";
    if (form.reportValidity()) fields.key.focus();
    return null;
  }
  const given = SAMPLING.filter((name) => fields[name].value);
  return {
    models: [fields.model.value, fields.rival.value].filter(Boolean),
    system: fields.system.value,
    raw: fields.raw.checked,
    sampling: Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber])),
    alternatives: fields.alternatives.valueAsNumber,
  };
}

export const hasModel = () => Boolean(fields.model.value);

/** Lists the models, and from then on calls `changed` whenever the settings are different. */
export function startSettings(changed) {
  toggle.onclick = () => (toggle.ariaExpanded = String(toggle.ariaExpanded !== "true"));
  fields.key.value = apiKey.get();
  form.onchange = async ({ target }) => {
    fields.system.disabled = fields.raw.checked;
    if (target === fields.key) {
      apiKey.set(target.value);
      await listModels();
    }
    changed();
  };
  listModels().then(changed);
}

async function listModels() {
  listing.abort();
  const { signal } = (listing = new AbortController());
  if (!hasModel()) offer(fields.model, [], "loading…");
  let models = [];
  let notice = "";
  try {
    const { data } = await call("v1/models", null, signal);
    models = [...new Set(data.map((card) => card.root))]; // an alias is the same model again
    if (!models.length) notice = errorBox("No models.", "This key may not use any.");
  } catch (error) {
    if (signal.aborted) return;
    notice = explain(error);
    if (error.status === 401) {
      toggle.ariaExpanded = "true";
      fields.key.focus();
    }
  }
  byId("notice").replaceChildren(notice);
  offer(fields.model, models, models.length ? null : "none");
  offer(fields.rival, models, "none");
}

function explain({ status, message }) {
  if (status !== 401) return errorBox("The models cannot be listed:", `${message}. Reload the page to try again.`);
  if (apiKey.get()) return errorBox("The key was refused:", message);
  return errorBox("This gateway needs an API key.", "Enter it in the settings. It stays in this browser tab.");
}

function offer(select, models, blank) {
  const chosen = select.value;
  const options = models.map((model) => new Option(model, model, false, model === chosen));
  select.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
}
