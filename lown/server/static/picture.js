// The picture that a question is about: one of the demo's scenes, a file, or none.

import { InputError, call, serverSettings } from "./api.js";
import { byId, element, showError } from "./page.js";

const megabytes = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;

function readAsDataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new InputError("the browser cannot read it."));
    reader.readAsDataURL(file);
  });
}

/** Returns a file's data URI, the model's view of its first page, and its number of pages. */
async function readPicture(file, signal) {
  if (file.size === 0) throw new InputError("it is empty.");
  if (file.type === "image/svg+xml") {
    throw new InputError("it is an SVG drawing. Save it as a PNG first.");
  }
  const limit = (await serverSettings()).max_file_bytes;
  if (file.size > limit) {
    throw new InputError(`it is larger than the ${megabytes(limit)} that this server takes.`);
  }
  // Browsers treat rotation and transparency in their own ways, so the server draws the preview.
  const uri = await readAsDataUri(file);
  const body = JSON.stringify({ url: uri });
  const reply = await call("v1/playground/preview", { method: "POST", body, signal });
  const { url, pages } = await reply.json();
  return { uri, preview: url, pages };
}

export class Picture {
  #uri = null;
  #isUntouched = true; // the visitor has chosen nothing yet
  #newFile = null; // it takes the picture's place once it has been read
  #reading = null; // the promise and the AbortController of that file's reading
  #onChange;

  /** `onChange` is called when another picture, or none, has taken the picture's place. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Returns the picture's data URI, or null. A new file is read first, which may throw. */
  async uri() {
    while (this.#newFile) await (this.#reading?.promise ?? this.#readNewFile());
    return this.#uri;
  }

  /** Chooses a picture that needs no reading, or with null removes the picture. */
  choose(uri) {
    this.#startChange(null);
    this.#show(uri, uri);
    this.#onChange();
  }

  chooseFile(file) {
    if (!file) return;
    this.#startChange(file);
    this.readWaitingFile();
  }

  /** Reads the new file, if there is one that is not being read. */
  readWaitingFile() {
    if (!this.#newFile || this.#reading) return;
    this.#readNewFile().catch((error) => showError(error.message));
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
    this.#newFile = file;
    this.#showNewFile();
    showError("");
  }

  #readNewFile() {
    const controller = new AbortController();
    const promise = this.#read(this.#newFile, controller.signal);
    this.#reading = { controller, promise };
    this.#showNewFile();
    return promise;
  }

  async #read(file, signal) {
    try {
      const { uri, preview, pages } = await readPicture(file, signal);
      signal.throwIfAborted();
      this.#endReading(null);
      this.#show(uri, preview, pages);
      this.#onChange();
    } catch (error) {
      if (signal.aborted) return; // another picture has been chosen since
      if (error instanceof InputError) {
        this.#endReading(null);
        throw new Error(`“${file.name}” cannot be used: ${error.message}`);
      }
      this.#endReading(file); // the file is not at fault, so it waits to be read again
      throw error;
    }
  }

  #endReading(waitingFile) {
    this.#reading = null;
    this.#newFile = waitingFile;
    this.#showNewFile();
  }

  #showNewFile() {
    const name = `“${this.#newFile?.name}”`;
    const status = this.#reading ? `Reading ${name}…` : `${name} will be read when you ask.`;
    byId("reading").textContent = this.#newFile ? status : "";
    byId("picture-area").setAttribute("aria-busy", Boolean(this.#newFile));
  }

  #show(uri, preview, pages = 1) {
    this.#uri = uri;
    byId("picture").hidden = !uri;
    byId("remove").hidden = !uri;
    byId("picture-hint").hidden = Boolean(uri);
    byId("pages").textContent = pages > 1 ? `Page 1 of ${pages}. The model sees them all.` : "";
    if (uri) byId("picture").src = preview;
    for (const button of byId("scenes").children) {
      button.setAttribute("aria-pressed", button.firstChild.src === uri);
    }
  }
}
