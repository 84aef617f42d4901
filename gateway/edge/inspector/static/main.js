// Joins the composer, the settings and the two views.

import { card } from "./card.js";
import { Chat } from "./chat.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { showPrompts } from "./prompt.js";
import { follow } from "./scrolling.js";
import { checkedSettings, hasModel, startSettings } from "./settings.js";

const TYPING_PAUSE_MS = 500; // scoring a prompt is an engine's work, so it waits for a pause

const conversation = new Conversation();
const chat = new Chat(conversation);
const composer = byId("composer");
const { message, send, stop } = composer.elements;
let typing;

function showView(shown) {
  card.close();
  for (const view of ["chat", "prompt"]) {
    byId(view).hidden = view !== shown;
    byId(`show-${view}`).ariaPressed = String(view === shown);
  }
  if (shown === "chat") follow();
  updatePrompt();
}

function updatePrompt() {
  if (byId("prompt").hidden) return;
  const settings = hasModel() && checkedSettings();
  if (!settings) return showPrompts([]);
  if (message.value) {
    const subjects = settings.models.map((model, side) => ({ model, input: conversation.input(message.value, side, settings) }));
    showPrompts(subjects, "What would be sent for the message that you are typing.", settings.alternatives);
  } else {
    const answers = conversation.turns.at(-1)?.version.answers ?? [];
    showPrompts(answers, "What was sent for your last message.", settings.alternatives);
  }
}

function updateComposer() {
  if (document.activeElement === (chat.busy ? send : stop)) message.focus();
  send.hidden = chat.busy;
  stop.hidden = !chat.busy;
  send.disabled = !hasModel();
}

composer.onsubmit = (event) => {
  event.preventDefault();
  if (!message.value || !chat.send(message.value)) return;
  message.value = "";
  showView("chat");
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};
message.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(updatePrompt, TYPING_PAUSE_MS);
};
stop.onclick = () => chat.stop();
chat.addEventListener("change", updateComposer);

byId("show-chat").onclick = () => showView("chat");
byId("show-prompt").onclick = () => showView("prompt");
byId("new-chat").onclick = () => {
  chat.clear();
  showView("chat");
  message.focus();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || byId("snippet").open) return;
  if (!card.held) chat.stop();
  card.close();
};

startSettings(() => {
  updateComposer();
  updatePrompt();
});
