// One answer as it fills in, with its settings, its cost, and a bar for each step.

import { call, chunksOf } from "./api.js";
import { byId, element } from "./page.js";

const SLOW_STEP_MS = 90;
const NO_PICTURE = "There is no picture, so no word is marked. Every policy then decodes alike.";
const IS_CUT = "The answer is cut: it reached the length limit.";
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Returns a token's element. The space before a marked word is left unmarked. */
function token(piece, isMarked) {
  const word = piece.trimStart();
  const made = element("span", "", piece.slice(0, piece.length - word.length));
  made.append(isMarked ? element("mark", "full", word) : element("span", "text", word));
  return made;
}

const isMarked = (slot) => slot.querySelector("mark") !== null;

function flopsInWords(flops) {
  if (flops >= 1e12) return `${(flops / 1e12).toFixed(1)} TFLOPs`;
  return `${(flops / 1e9).toFixed(2)} GFLOPs`;
}

/** Returns a sentence that tells a screen reader's user which words are marked. */
function marksInWords(slots) {
  const marked = slots.filter(isMarked);
  if (marked.length === 0) return "";
  if (marked.length === slots.length) {
    return "Every word was written at a step that read the image.";
  }
  const withGaps = slots.map((slot) => (isMarked(slot) ? slot.textContent : "\0")).join("");
  const runs = withGaps.split("\0").map((run) => run.trim());
  return `Written at the steps that read the image: ${runs.filter(Boolean).join(", ")}.`;
}

export class Panel {
  #hasPicture = false;

  constructor(id) {
    this.section = byId(id);
    this.title = this.section.querySelector("h2");
    this.settings = this.section.querySelector(".settings");
    this.status = this.section.querySelector(".cost");
    this.steps = this.section.querySelector(".steps");
    this.answer = this.section.querySelector(".answer");
    this.notes = this.section.querySelector(".notes");
    this.spoken = this.section.querySelector(".spoken");
  }

  showSettings(options) {
    const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));
    const pairs = Object.entries(options).map(([name, value]) => `${name}=${written(value)}`);
    this.settings.textContent = pairs.join(", ");
  }

  clear(status = "") {
    for (const part of [this.answer, this.steps, this.notes, this.spoken]) part.replaceChildren();
    this.status.textContent = status;
  }

  /** Streams an answer into the panel, and returns its text and its cost. */
  async run(request, hasPicture, signal) {
    this.#hasPicture = hasPicture;
    const body = JSON.stringify({ ...request, stream: true, trace: true });
    const reply = await call("v1/chat/completions", { method: "POST", body, signal });
    signal.throwIfAborted();
    if (!hasPicture) this.notes.append(element("p", "", NO_PICTURE));
    let text = "";
    let cost = null;
    let drawnAt = 0;
    for await (const chunk of chunksOf(reply)) {
      signal.throwIfAborted();
      for (const warning of chunk.warnings ?? []) {
        this.notes.append(element("p", "warning", `Warning: ${warning}`));
      }
      const [choice] = chunk.choices;
      text += choice.delta.content ?? "";
      for (const step of choice.trace ?? []) {
        if (byId("slow").checked) await sleep(drawnAt + SLOW_STEP_MS - performance.now());
        signal.throwIfAborted();
        this.#drawStep(step);
        drawnAt = performance.now();
      }
      if (choice.finish_reason) {
        cost = chunk.lown;
        this.#showText(text);
        this.#showCost(cost);
        if (choice.finish_reason === "length") this.notes.prepend(element("p", "warning", IS_CUT));
      }
    }
    signal.throwIfAborted();
    return { text, cost };
  }

  #drawStep(step) {
    const readImage = this.#hasPicture && step.route === "full";
    const slots = this.answer.children; // one for each position of the response
    while (slots.length < step.length) this.answer.append(element("span", "mask"));
    while (slots.length > step.length) this.answer.lastChild.remove(); // a stop has appeared
    step.positions.forEach((position, index) => {
      slots[position]?.replaceWith(token(step.pieces[index], readImage));
    });
    for (const [position, piece] of Object.entries(step.revised)) {
      slots[position].replaceWith(token(piece, isMarked(slots[position])));
    }
    // A screen reader would say it again at each step.
    if (this.steps.children.length === 0) this.status.textContent = "Decoding…";
    this.steps.append(element("span", `tick ${readImage ? "full" : "text"}`));
  }

  /** Keeps the pieces that spell the final text. A stop may cut the last of them short. */
  #showText(text) {
    const kept = [];
    let rest = text;
    for (const slot of this.answer.children) {
      const piece = slot.textContent;
      if (!piece || !rest.startsWith(piece)) continue;
      kept.push(slot);
      rest = rest.slice(piece.length);
    }
    if (rest) kept.push(element("span", "text", rest));
    if (!text) kept.push(element("span", "quiet", "The answer is empty."));
    this.answer.replaceChildren(...kept);
    const sentences = [`${this.title.textContent}:`, this.answer.textContent, marksInWords(kept)];
    this.spoken.textContent = sentences.join(" ");
  }

  #showCost(cost) {
    const forwards = this.#hasPicture
      ? `${cost.full_forwards} FULL + ${cost.text_forwards} TEXT-ONLY forwards`
      : `${cost.full_forwards + cost.text_forwards} forwards`;
    const work = `${flopsInWords(cost.executed_flops)}, ${cost.seconds.toFixed(2)} s`;
    this.status.textContent = `${forwards}\n${work}`;
  }
}
