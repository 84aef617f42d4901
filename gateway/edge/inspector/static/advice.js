// What the user can do about a request that failed.

/** A sentence, or "" if there is nothing to add to the error's own message. */
export function advice({ message, code, status, retryAfter }) {
  if (code === "context_length_exceeded") return "Edit the message, lower Max tokens or start a new chat.";
  if (message.includes("no chat template")) return "Tick “Raw prompt” in the settings to use this model.";
  if (code === "body_too_large") return "Start a new chat, with less text or smaller images.";
  if (status === 401) return "Check the API key in the settings.";
  return retryAfter ? `Wait ${retryAfter} s before the next request.` : "";
}
