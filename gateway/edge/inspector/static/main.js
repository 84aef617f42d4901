// Joins the composer, the settings and the views.

import { Attachments } from "./attachments.js";
import { card } from "./card.js";
import { Chat } from "./chat.js";
import { Conversation } from "./conversation.js";
import { afterTyping, byId, submitOnEnter } from "./dom.js";
import { updateFleet } from "./fleet.js";
import { showPrompts } from "./prompt.js";
import { follow, forgetPlace, startAtTop } from "./scrolling.js";
import { currentSettings, hasModel, startSettings } from "./settings.js";
import { updateUsage } from "./usage.js";

const VIEWS = ["chat", "prompt", "fleet", "usage"];
const conversation = new Conversation();
const chat = new Chat(conversation);
const composer = byId("composer");
const { message, send, stop } = composer.elements;
const updatePromptSoon = afterTyping(updatePrompt); // scoring a prompt is an engine's work
const attachments = new Attachments(updatePromptSoon);

/** The message that is being written. */
const draft = () => ({ text: message.value, images: attachments.images });
const isEmpty = ({ text, images }) => !text && !images.length;

function showView(shown) {
  if (!byId(shown).hidden) return;
  card.close();
  for (const view of VIEWS) {
    byId(view).hidden = view !== shown;
    byId(`show-${view}`).ariaPressed = String(view === shown);
  }
  updatePrompt();
  updateFleet();
  updateUsage();
  forgetPlace();
  (shown === "chat" || shown === "prompt" ? follow : startAtTop)(byId(shown));
}

function updatePrompt() {
  if (byId("prompt").hidden) return;
  const settings = currentSettings();
  const [prompts, caption] = promptsToShow(settings);
  showPrompts(prompts, caption, settings.alternatives);
}

function promptsToShow(settings) {
  const last = conversation.turns.at(-1);
  if (!isEmpty(draft()) || !last) {
    const begun = !isEmpty(draft()) || (settings.system && !settings.raw);
    return [begun ? conversation.prompts(draft(), settings) : [], "What would be sent for your message."];
  }
  const prompts = conversation.prompts(last.version.message, settings, last);
  const sent = last.version.answers.map(({ model, input }) => ({ model, input }));
  const same = JSON.stringify(prompts) === JSON.stringify(sent);
  return [prompts, same ? "What was sent for your last message." : "What Retry would now send for your last message."];
}

function updateComposer() {
  if (document.activeElement === (chat.busy ? send : stop)) message.focus();
  send.hidden = chat.busy;
  stop.hidden = !chat.busy;
  send.disabled = !hasModel();
}

/** The first click changes what is under the pointer, as from Send to Stop. Only version arrows count each click. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions")) return;
  event.preventDefault();
  event.stopPropagation();
}

composer.onsubmit = (event) => {
  event.preventDefault();
  if (isEmpty(draft()) || !attachments.sendable || !chat.send(draft())) return;
  message.value = "";
  attachments.clear();
  showView("chat");
};
submitOnEnter(message);
message.oninput = updatePromptSoon;
stop.onclick = () => chat.stop();
chat.addEventListener("change", updateComposer);

for (const view of VIEWS) byId(`show-${view}`).onclick = () => showView(view);
byId("new-chat").onclick = () => {
  chat.clear();
  showView("chat");
  message.focus();
};
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreSecondClick, { capture: true });
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || byId("snippet").open) return;
  if (card.open) card.close();
  else chat.stop();
};

startSettings(() => {
  updateComposer();
  attachments.update();
  updatePromptSoon();
  updateUsage();
});
