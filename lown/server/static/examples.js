// The examples that fill in the form: the demo model's questions, and a schema with its question.

import { byId } from "./page.js";

export function offerExamples(questions, withSchema) {
  const list = byId("examples");
  const exampleSchema = JSON.stringify(withSchema.schema, null, 1);
  byId("example-schema").addEventListener("click", () => {
    byId("question").value = withSchema.question;
    byId("schema").value = exampleSchema;
    list.value = "";
  });

  byId("examples-field").hidden = questions.length === 0;
  list.append(...questions.map((question) => new Option(question)));
  list.addEventListener("change", () => {
    if (!list.value) return;
    byId("question").value = list.value;
    // The example's schema fits only its own question.
    const isStale = byId("schema").value === exampleSchema && list.value !== withSchema.question;
    if (isStale) byId("schema").value = "";
  });
  // Once the question is another, the same example can be chosen again.
  byId("question").addEventListener("input", () => (list.value = ""));
}
