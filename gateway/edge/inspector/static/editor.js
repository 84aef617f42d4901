// The form in which a message that was sent is changed.

import { make, submitOnEnter } from "./dom.js";

/** `send(text)` says whether it was sent. `close()` is called once it was, or when the user gives up. */
export function editor(text, send, close) {
  const field = make("textarea", { name: "text", value: text, required: true, dir: "auto", ariaLabel: "Edited text" });
  const cancel = make("button", { type: "button", onclick: close }, "Cancel");
  const form = make("form.editor", {}, field, cancel, make("button.primary", {}, "Ask again"));
  submitOnEnter(field);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (send(field.value)) close();
  };
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation(); // or it would stop the answer too
    close();
  };
  return form;
}
