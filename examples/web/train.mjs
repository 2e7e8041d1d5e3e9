import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { batches, readTensors, step, writeTensors } from "./step.mjs";

const [form, button, log, link] = ["form", "button", "pre", "a"].map((tag) => document.querySelector(tag));

async function train(fields) {
  const bytes = async (name) => new Uint8Array(await fields.get(name).arrayBuffer());
  const session = await ort.InferenceSession.create(await bytes("step"));
  const [state, data] = [readTensors(ort, await bytes("state")), readTensors(ort, await bytes("data"))];
  for (let epoch = 1; epoch <= Number(fields.get("epochs")); epoch++) {
    let report;
    for (const batch of batches(ort, data, Number(fields.get("size")))) report = await step(session, state, batch);
    log.append(`epoch ${epoch}: loss ${report.loss.toPrecision(6)}, norm ${report.grad_norm.toPrecision(3)}\n`);
    await new Promise((resolve) => setTimeout(resolve)); // lets the page draw
  }
  await session.release();
  return writeTensors(state);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  button.disabled = link.hidden = true;
  log.textContent = "";
  try {
    link.href = URL.createObjectURL(await train(new FormData(form)));
    link.hidden = false;
  } catch (error) {
    log.append(`${error}\n`);
  }
  button.disabled = false;
});
