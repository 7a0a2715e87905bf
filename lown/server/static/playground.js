// The playground is an ordinary client of the chat API. It writes all text as text nodes.

const SLOW_STEP_MS = 90;
const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

let picture = null; // a data URI
let running = null; // the AbortController of the question that is being answered

function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

// The server

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key has only ASCII characters, and no spaces.");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let reply;
  try {
    reply = await fetch(path, { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached. Is it still running?");
  }
  if (reply.ok) return reply;
  if (reply.status === 401) {
    byId("key-field").hidden = false;
    byId("key").focus();
    throw new Error(key ? "The server did not accept that API key." : "Enter the API key first.");
  }
  const body = await reply.json().catch(() => null); // a proxy's error is not JSON
  throw new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
}

/** The chunks of a streamed reply. */
async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function showModel() {
  const models = await (await call("v1/models")).json();
  byId("model").textContent = `model: ${models.data[0].id}`;
}

// The answers

/** A token's text, marked with its route. The space before a word is left unmarked. */
function token(piece, route) {
  const word = piece.trimStart();
  const made = element("span", "", piece.slice(0, piece.length - word.length));
  made.append(element("span", route, word));
  return made;
}

function inWords(flops) {
  return flops >= 1e12 ? `${(flops / 1e12).toFixed(1)} TFLOPs` : `${(flops / 1e9).toFixed(2)} GFLOPs`;
}

/** One answer as it fills in, with a bar for each step and then its cost. */
class Panel {
  constructor(id) {
    this.section = byId(id);
    this.answer = this.section.querySelector(".answer");
    this.steps = this.section.querySelector(".steps");
    this.status = this.section.querySelector(".cost");
  }

  clear(status = "") {
    this.answer.replaceChildren();
    this.steps.replaceChildren();
    this.status.textContent = status;
  }

  drawStep(step) {
    const slots = this.answer.children; // one for each position of the response
    while (slots.length < step.length) this.answer.append(element("span", "mask"));
    while (slots.length > step.length) this.answer.lastChild.remove(); // a stop has appeared
    step.positions.forEach((position, index) => {
      slots[position]?.replaceWith(token(step.pieces[index], step.route));
    });
    for (const [position, piece] of Object.entries(step.revised)) {
      slots[position].replaceWith(token(piece, slots[position].lastChild.className));
    }
    this.steps.append(element("span", `tick ${step.route}`));
    this.status.textContent = "Decoding…";
  }

  /** Keeps the pieces that spell the final text. A stop may cut the last of them short. */
  finish(text, cost, finishReason) {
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

    const forwards = `${cost.full_forwards} FULL + ${cost.text_forwards} TEXT-ONLY forwards`;
    const work = `${inWords(cost.executed_flops)}, ${cost.seconds.toFixed(2)} s`;
    const ending = finishReason === "length" ? ". It reached the length limit." : "";
    this.status.textContent = `${forwards}\n${work}${ending}`;
  }

  async run(request, signal) {
    this.clear("Waiting for the model…");
    const body = JSON.stringify({ ...request, stream: true, trace: true });
    const reply = await call("v1/chat/completions", { method: "POST", body, signal });
    let text = "";
    let drawnAt = 0;
    for await (const chunk of chunksOf(reply)) {
      const [choice] = chunk.choices;
      text += choice.delta.content ?? "";
      for (const step of choice.trace ?? []) {
        if (byId("slow").checked) await sleep(drawnAt + SLOW_STEP_MS - performance.now());
        signal.throwIfAborted();
        this.drawStep(step);
        drawnAt = performance.now();
      }
      signal.throwIfAborted();
      if (choice.finish_reason) this.finish(text, chunk.lown, choice.finish_reason);
    }
  }
}

const lown = new Panel("lown");
const baseline = new Panel("baseline");

async function ask(event) {
  event.preventDefault();
  running?.abort();
  const mine = new AbortController();
  running = mine;
  showError("");
  byId("stop").hidden = false;

  const content = [{ type: "text", text: byId("question").value }];
  if (picture) content.unshift({ type: "image_url", image_url: { url: picture } });
  const request = { messages: [{ role: "user", content }] };

  async function runIn(panel, options) {
    try {
      await panel.run({ ...request, ...options }, mine.signal);
      if (!byId("model").textContent) showModel().catch(() => {}); // the key has just been given
    } catch (error) {
      if (running !== mine) return; // a newer question has the panel
      panel.status.textContent = mine.signal.aborted ? "Stopped." : "No answer.";
      if (mine.signal.aborted) return;
      showError(error.message);
      byId("error").scrollIntoView({ block: "nearest" });
    }
  }

  baseline.clear();
  const runs = [runIn(lown, {})];
  if (byId("compare").checked) runs.push(runIn(baseline, { policy: "baseline" }));
  lown.section.scrollIntoView({ block: "nearest" }); // on a phone it is below the form
  await Promise.all(runs);
  if (running === mine) byId("stop").hidden = true;
}

// The picture

function choosePicture(url) {
  picture = url;
  showError("");
  byId("picture").hidden = !url;
  byId("remove").hidden = !url;
  byId("picture-hint").hidden = Boolean(url);
  if (url) byId("picture").src = url;
  for (const button of byId("scenes").children) {
    button.setAttribute("aria-pressed", button.firstChild.src === url);
  }
}

function chooseFile(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onload = () => choosePicture(reader.result);
  reader.onerror = () => showError(`${file.name} cannot be read.`);
  reader.readAsDataURL(file);
}

async function showExamples() {
  const { notice, scenes } = await (await call("examples")).json();
  byId("notice").textContent = notice;
  byId("scenes").hidden = scenes.length === 0;
  for (const scene of scenes) {
    const image = new Image();
    image.src = scene.url;
    image.alt = `Scene: ${scene.label}`;
    const button = element("button", "");
    button.type = "button";
    button.append(image);
    button.addEventListener("click", () => choosePicture(scene.url));
    byId("scenes").append(button);
  }
  choosePicture(picture ?? scenes[0]?.url ?? null);
}

// Events

byId("form").addEventListener("submit", ask);
byId("stop").addEventListener("click", () => {
  running.abort();
  byId("ask").focus();
});
byId("remove").addEventListener("click", () => {
  choosePicture(null);
  byId("file").focus();
});
byId("file").addEventListener("change", (event) => {
  chooseFile(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
});
byId("compare").addEventListener("change", (event) => {
  baseline.section.hidden = !event.target.checked;
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
});

document.addEventListener("paste", (event) => chooseFile(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  chooseFile(event.dataTransfer.files[0]);
});

baseline.section.hidden = !byId("compare").checked; // a browser may restore it after a reload
showExamples()
  .then(showModel)
  .catch((error) => {
    if (byId("key-field").hidden) showError(error.message);
  });
