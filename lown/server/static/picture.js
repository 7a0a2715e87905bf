// The picture that a question is about: one of the demo's scenes, a file, or none.

import { KeyError, call, serverSettings } from "./api.js";
import { byId, element, showError } from "./page.js";

const megabytes = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;

function readAsDataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("the browser cannot read it."));
    reader.readAsDataURL(file);
  });
}

/** Returns a file's data URI, and a preview of the pixels that the server reads in it. */
async function readPicture(file, signal) {
  if (file.size === 0) throw new Error("it is empty.");
  const limit = (await serverSettings()).max_file_bytes;
  if (file.size > limit) {
    throw new Error(`it is ${megabytes(file.size)}, and this server takes ${megabytes(limit)}.`);
  }
  // Browsers treat rotation and transparency in their own ways, so the server draws the preview.
  const uri = await readAsDataUri(file);
  const body = JSON.stringify({ url: uri });
  const reply = await call("v1/playground/preview", { method: "POST", body, signal });
  return { uri, preview: (await reply.json()).url };
}

export class Picture {
  #uri = null;
  #isUntouched = true; // the visitor has chosen nothing yet
  #newFile = null; // it takes the picture's place once it has been read
  #reading = null; // the promise and the AbortController of that file's reading
  #onChange;

  /** `onChange` is called as soon as the visitor chooses or removes a picture. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Returns the picture's data URI, or null. It waits for a new file, and throws if it is bad. */
  async uri() {
    if (this.#newFile) await (this.#reading?.promise ?? this.#readNewFile());
    return this.#uri;
  }

  /** Chooses a picture that needs no reading, or with null removes the picture. */
  choose(uri) {
    this.#startChange(null);
    this.#show(uri, uri);
  }

  chooseFile(file) {
    if (!file) return;
    this.#startChange(file);
    this.#readNewFile().catch((error) => {
      if (error.name !== "AbortError") showError(error.message);
    });
  }

  addScenes(scenes) {
    byId("scenes").hidden = scenes.length === 0;
    for (const scene of scenes) {
      const image = new Image();
      image.src = scene.url;
      image.alt = `Scene: ${scene.label}`;
      const button = element("button", "");
      button.type = "button";
      button.append(image);
      button.addEventListener("click", () => this.choose(scene.url));
      byId("scenes").append(button);
    }
    if (scenes.length > 0 && this.#isUntouched) this.#show(scenes[0].url, scenes[0].url);
  }

  #startChange(file) {
    this.#reading?.controller.abort();
    this.#reading = null;
    this.#isUntouched = false;
    this.#setNewFile(file);
    showError("");
    this.#onChange();
  }

  #readNewFile() {
    const controller = new AbortController();
    const promise = this.#read(this.#newFile, controller.signal);
    this.#reading = { controller, promise };
    return promise;
  }

  async #read(file, signal) {
    try {
      const { uri, preview } = await readPicture(file, signal);
      signal.throwIfAborted();
      this.#show(uri, preview);
    } catch (error) {
      signal.throwIfAborted(); // another picture has been chosen since
      this.#reading = null;
      if (error instanceof KeyError) throw error; // the file stays, and Ask reads it again
      this.#setNewFile(null);
      throw new Error(`“${file.name}” cannot be used: ${error.message}`);
    }
    this.#reading = null;
    this.#setNewFile(null);
  }

  #setNewFile(file) {
    this.#newFile = file;
    byId("reading").textContent = file ? `Reading “${file.name}”…` : "";
    byId("picture-area").setAttribute("aria-busy", Boolean(file));
  }

  #show(uri, preview) {
    this.#uri = uri;
    byId("picture").hidden = !uri;
    byId("remove").hidden = !uri;
    byId("picture-hint").hidden = Boolean(uri);
    if (uri) byId("picture").src = preview;
    for (const button of byId("scenes").children) {
      button.setAttribute("aria-pressed", button.firstChild.src === uri);
    }
  }
}
