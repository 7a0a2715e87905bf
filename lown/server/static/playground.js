// The playground's entry point: asking a question, and the page's events.

import { BusyError, KeyError, call, serverSettings } from "./api.js";
import { offerExamples } from "./examples.js";
import { byId, showError } from "./page.js";
import { Panel } from "./panel.js";
import { Picture } from "./picture.js";
import { clearVerdict, showVerdict } from "./verdict.js";

const TYPING_PAUSE_MS = 300;
const ADDRESS = /^(https?|file|blob|data):\S+$/;
const lown = new Panel("lown");
const baseline = new Panel("baseline");
const picture = new Picture(onNewPicture);
const isNarrow = matchMedia("(max-width: 48rem)"); // as in playground.css
let running = null; // the AbortController of the question that is being answered
let isWaitingForPicture = false; // whether that question has yet to be given its picture

function setRunning(controller) {
  running = controller;
  if (!controller && document.activeElement === byId("stop")) byId("ask").focus();
  byId("stop").disabled = !controller;
}

function discardAnswers() {
  running?.abort();
  setRunning(null);
  lown.clear();
  baseline.clear();
  clearVerdict();
}

function onNewPicture() {
  if (!(running && isWaitingForPicture)) discardAnswers();
}

/** Returns a promise that is rejected when the signal aborts. */
function abortOf(signal) {
  return new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
}

function showSettings(settings, seed = {}) {
  byId("model").textContent = `model: ${settings.model}`;
  lown.title.textContent = settings.options.policy === "lown" ? "lown" : "This server";
  lown.showSettings({ ...settings.options, ...seed });
  baseline.showSettings({ ...settings.baseline_options, ...seed });
}

/** Returns the request that both panels share, and whether it has a picture. */
async function makeRequest(question, schema, signal) {
  isWaitingForPicture = true;
  await examplesAdded;
  const settings = await serverSettings();
  signal.throwIfAborted();
  const uri = await picture.uri();
  signal.throwIfAborted();
  isWaitingForPicture = false;
  const seed = settings.needs_seed ? { seed: Math.floor(Math.random() * 1e6) } : {};
  showSettings(settings, seed);
  const content = [{ type: "text", text: question }];
  if (uri) content.unshift({ type: "image_url", image_url: { url: uri } });
  const request = { messages: [{ role: "user", content }], ...seed };
  if (schema) request.json_schema = schema; // as text, since an object may reorder its keys
  return { request, hasPicture: Boolean(uri) };
}

async function ask() {
  const question = byId("question").value;
  const schema = byId("schema").value.trim();
  if (!question.trim()) {
    showError("Type a question first.");
    return;
  }
  discardAnswers();
  showError("");
  const controller = new AbortController();
  const { signal } = controller;
  setRunning(controller);
  // A file's reading cannot be cut short, so Stop does not wait for it.
  const prepared = Promise.race([makeRequest(question, schema, signal), abortOf(signal)]);

  async function runIn(panel, options) {
    const { request, hasPicture } = await prepared;
    return panel.run({ ...request, ...options }, hasPicture, signal);
  }

  const firstTries = [];
  /** Returns the panel's answer, or null if it has none. */
  async function answerIn(panel, options) {
    panel.clear("Waiting for the model…");
    const firstTry = runIn(panel, options);
    firstTries.push(firstTry);
    try {
      return await firstTry.catch(async (error) => {
        if (!(error instanceof BusyError) || firstTries.length === 1) throw error;
        await Promise.allSettled(firstTries); // the other panel may have taken the last place
        return runIn(panel, options);
      });
    } catch (error) {
      if (running !== controller) return null; // a newer question or picture has the panel
      panel.status.textContent = signal.aborted ? "Stopped." : "No answer.";
      if (!signal.aborted) showError(error.message);
      return null;
    }
  }

  const runs = [answerIn(lown, {})];
  if (byId("compare").checked) {
    runs.push(answerIn(baseline, { policy: "baseline", speed_ups: false }));
  }
  // On a phone the answers are below the form. Stop stays in view with them.
  if (isNarrow.matches) byId("actions").scrollIntoView({ block: "start" });
  else lown.status.scrollIntoView({ block: "nearest" });
  const [ours, baselines] = await Promise.all(runs);
  if (running !== controller) return;
  setRunning(null);
  if (ours && baselines) showVerdict(ours, baselines);
}

async function addExamples() {
  const examples = await (await call("examples")).json();
  byId("notice").textContent = examples.notice;
  picture.addScenes(examples.scenes);
  offerExamples(examples.questions, examples.with_schema);
}

/** Goes on with what was waiting for the API key, if the key is now right. */
async function tryKey() {
  const settings = await serverSettings().catch(() => null); // it may be half typed
  if (!settings || running) return;
  showError("");
  if (!byId("model").textContent) showSettings(settings);
  picture.readWaitingFile();
}

function paste(event) {
  const [file] = event.clipboardData.files;
  const text = event.clipboardData.getData("text/plain").trim();
  if (!file) return;
  // File managers add the file's name, and browsers its address. Any other text is what was copied,
  // and an office program has added a picture of it.
  const isPicture = !text || text.endsWith(file.name) || ADDRESS.test(text);
  if (!isPicture) return;
  event.preventDefault();
  picture.chooseFile(file);
}

// Ask may scroll the page, so the second half of a double click could land on anything.
let firstClickWasOnAsk = false;
function ignoreSecondClickOnAsk(event) {
  if (event.detail <= 1) {
    firstClickWasOnAsk = event.target === byId("ask");
  } else if (firstClickWasOnAsk) {
    event.preventDefault();
    event.stopPropagation();
  }
}

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
byId("stop").addEventListener("click", () => running.abort());
byId("remove").addEventListener("click", () => {
  picture.choose(null);
  byId("file").focus();
});
byId("file").addEventListener("change", (event) => {
  picture.chooseFile(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
});
let keyTimer = null;
byId("key").addEventListener("input", () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(tryKey, TYPING_PAUSE_MS);
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
});

document.addEventListener("click", ignoreSecondClickOnAsk, { capture: true });
document.addEventListener("paste", paste);
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  picture.chooseFile(event.dataTransfer.files[0]);
});

const examplesAdded = addExamples().catch((error) => showError(error.message));
serverSettings().then(showSettings, (error) => {
  if (!(error instanceof KeyError)) showError(error.message); // the key's field says enough
});
