// The settings form.

import { byId } from "./dom.js";
import { startModels } from "./models.js";

const SAMPLING = ["temperature", "max_tokens", "top_p", "top_k", "min_p", "seed"];
const form = byId("settings");
const fields = form.elements;
const toggle = byId("show-settings");

/** The settings as they stand, even with a field that is wrong. Empty fields are left to the server. */
export function currentSettings() {
  const given = SAMPLING.filter((name) => fields[name].value);
  return {
    models: [fields.model.value, fields.rival.value].filter(Boolean),
    system: fields.system.value,
    raw: fields.raw.checked,
    sampling: Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber])),
    alternatives: fields.alternatives.validity.valid ? fields.alternatives.valueAsNumber : 0,
  };
}

/** The settings, or null once the focus is on what is wrong with them. So it is only for what the user asks for. */
export function checkedSettings() {
  if (hasModel() && form.checkValidity()) return currentSettings();
  toggle.ariaExpanded = "true";
  if (form.reportValidity()) fields.key.focus();
  return null;
}

export const hasModel = () => Boolean(fields.model.value);

/** Lists the models, and from then on calls `changed` whenever the settings are different, keystroke by keystroke. */
export function startSettings(changed) {
  toggle.onclick = () => (toggle.ariaExpanded = String(toggle.ariaExpanded !== "true"));
  form.oninput = () => {
    fields.system.disabled = fields.raw.checked;
    byId("wrong-setting").textContent = whatIsWrong();
    changed();
  };
  startModels(changed);
}

function whatIsWrong() {
  const field = form.querySelector("input:invalid");
  return field ? `${field.labels[0].textContent.trim()}: ${field.validationMessage}` : "";
}
