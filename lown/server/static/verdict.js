// How an answer compares with the baseline's: the ratio of their costs, and the words that differ.

import { byId, element } from "./page.js";

const MAX_DIFFERENCES_SHOWN = 6;

/** Returns a text's words and signs, each with its place. Some languages have no spaces. */
function wordsOf(text) {
  const segments = new Intl.Segmenter(undefined, { granularity: "word" }).segment(text);
  return [...segments].filter((word) => word.segment.trim());
}

/** Returns pairs of passages, ours and theirs, that lie between the words that both have. */
export function differences(ourText, theirText) {
  const ours = wordsOf(ourText);
  const theirs = wordsOf(theirText);
  const isSame = (i, j) => ours[i]?.segment === theirs[j]?.segment;
  // common[i][j] is the length of the longest common subsequence of ours[i:] and theirs[j:].
  const common = Array.from({ length: ours.length + 1 }, () => new Uint16Array(theirs.length + 1));
  for (let i = ours.length - 1; i >= 0; i--) {
    for (let j = theirs.length - 1; j >= 0; j--) {
      const withoutOne = Math.max(common[i + 1][j], common[i][j + 1]);
      common[i][j] = isSame(i, j) ? common[i + 1][j + 1] + 1 : withoutOne;
    }
  }

  const passage = (text, words, start, stop) =>
    text.slice(words[start]?.index ?? text.length, words[stop]?.index).trim();
  const pairs = [];
  for (let i = 0, j = 0; i < ours.length || j < theirs.length; i++, j++) {
    const [ourStart, theirStart] = [i, j];
    while (!isSame(i, j)) {
      if (i === ours.length) j++;
      else if (j === theirs.length || common[i + 1][j] >= common[i][j + 1]) i++;
      else j++;
    }
    if (i > ourStart || j > theirStart) {
      pairs.push([passage(ourText, ours, ourStart, i), passage(theirText, theirs, theirStart, j)]);
    }
  }
  return pairs;
}

function costInWords(ours, baseline) {
  if (!ours || !baseline) return "There was nothing to decode.";
  const ratio = (Math.max(ours, baseline) / Math.min(ours, baseline)).toFixed(1);
  if (ratio === "1.0") return "It took about as many FLOPs as the baseline.";
  if (ours < baseline) return `The baseline took ${ratio} times as many FLOPs.`;
  return `It took ${ratio} times as many FLOPs as the baseline.`;
}

function differenceInWords([ours, theirs]) {
  const item = element("li", "");
  const quoted = (text) => element("bdi", "", `“${text}”`);
  if (!theirs) item.append(quoted(ours), " is not in the baseline's answer");
  else if (!ours) item.append(quoted(theirs), " is only in the baseline's answer");
  else item.append(quoted(ours), " where the baseline has ", quoted(theirs));
  return item;
}

export function clearVerdict() {
  byId("verdict").replaceChildren();
}

/** Each answer has its `text` and its `cost`. */
export function showVerdict(ours, baseline) {
  const pairs = differences(ours.text, baseline.text);
  const places = pairs.length === 1 ? "one place" : `${pairs.length} places`;
  const words = pairs.length ? `The words differ in ${places}:` : "The words are the same.";
  const summary = element("p", "", ` ${words}`);
  const cost = costInWords(ours.cost.executed_flops, baseline.cost.executed_flops);
  summary.prepend(element("strong", "", cost));

  const list = element("ul", "");
  list.append(...pairs.slice(0, MAX_DIFFERENCES_SHOWN).map(differenceInWords));
  const unshown = pairs.length - MAX_DIFFERENCES_SHOWN;
  if (unshown > 0) list.append(element("li", "", `and ${unshown} more`));
  byId("verdict").replaceChildren(summary, list);
}
