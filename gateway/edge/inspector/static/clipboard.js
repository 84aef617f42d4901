// Browsers give the clipboard only to HTTPS and localhost. Elsewhere the text is shown, selected.

import { byId } from "./dom.js";

const CONFIRMATION_MS = 1500;

/** `note` is shown with the text, if that has to be. */
export async function copy(text, button, note) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    const field = byId("snippet").querySelector("textarea");
    field.value = text;
    byId("snippet").querySelector(".note").textContent = note;
    byId("snippet").showModal();
    field.select();
    return;
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), CONFIRMATION_MS);
}
