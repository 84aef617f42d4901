// The images that go with the next message: chosen, pasted or dropped.

import { byId, errorBox, make, smallButton, thumbnail } from "./dom.js";
import { sees } from "./models.js";
import { currentSettings } from "./settings.js";

const composer = byId("composer");
const { attach, files, message } = composer.elements;
const TYPES = files.accept.split(",");
const REMEDY = "Remove its images, or change the settings.";

export class Attachments {
  images = []; // each is { name, url }. The list is replaced and never changed, since a sent message keeps it
  #reading = 0;
  #changed;

  /** `changed()` is called when an image comes or goes. */
  constructor(changed) {
    this.#changed = changed;
    attach.onclick = () => files.click();
    files.onchange = () => {
      this.#add([...files.files]);
      files.value = ""; // or choosing the same file again would be no change
      message.focus();
    };
    message.onpaste = (event) => this.#paste(event);
    document.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would open the file, and the chat would be lost
      composer.classList.add("dropping");
    };
    document.ondragleave = () => composer.classList.remove("dropping");
    document.ondrop = (event) => this.#drop(event);
  }

  /** False while a file is being read, or if the images would be left out. */
  get sendable() {
    return !this.#reading && !(this.images.length && obstacle());
  }

  clear() {
    this.#show([]);
  }

  /** Call when the settings change. */
  update(errors = []) {
    attach.hidden = Boolean(obstacle());
    const blocked = this.images.length && obstacle();
    const warnings = blocked ? [errorBox("The message cannot be sent:", blocked, REMEDY)] : [];
    byId("attached").replaceChildren(...this.images.map((image) => this.#chip(image)), ...warnings, ...errors);
  }

  #paste(event) {
    const { files, types } = event.clipboardData;
    // A spreadsheet or a word processor offers a picture of the text that was copied.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    this.#add([...files]);
  }

  #drop(event) {
    composer.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    this.#add([...event.dataTransfer.files]);
  }

  async #add(chosen) {
    const [added, errors] = [[], []];
    this.#reading++;
    for (const file of chosen) {
      try {
        added.push(await read(file));
      } catch (error) {
        errors.push(errorBox(`${file.name} is not attached:`, error.message));
      }
    }
    this.#reading--;
    this.#show([...this.images, ...added], errors);
  }

  #show(images, errors) {
    this.images = images;
    this.update(errors);
    this.#changed();
  }

  #chip(image) {
    const remove = () => {
      this.#show(this.images.filter((other) => other !== image));
      message.focus();
    };
    const button = smallButton("✕", remove, { type: "button", ariaLabel: `Remove ${image.name}` });
    return make("span", {}, thumbnail(image), button);
  }
}

/** Why no image can be sent with the settings as they stand, or "". */
function obstacle() {
  const { models, raw } = currentSettings();
  if (raw) return "a raw prompt takes no images.";
  if (!models.length) return "no model is chosen.";
  const blind = models.find((model) => !sees(model));
  return blind ? `${blind} takes no images.` : "";
}

async function read(file) {
  if (obstacle()) throw new Error(obstacle());
  if (!TYPES.includes(file.type)) throw new Error("it is not a PNG, JPEG, WebP or GIF image.");
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("it cannot be read as an image.");
  });
  bitmap.close();
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return { name: file.name, url };
}
