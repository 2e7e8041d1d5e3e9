import { readFile, writeFile } from "node:fs/promises";
import ort from "onnxruntime-node";
import { batches, readTensors, step, writeTensors } from "../web/step.mjs";

const [stepPath, dataPath, checkpointPath, epochs = 5, size = 32] = process.argv.slice(2);
if (!checkpointPath) {
  console.error("usage: node train.mjs STEP.onnx DATA.safetensors CHECKPOINT.safetensors [EPOCHS] [BATCH_SIZE]");
  process.exit(2);
}

const session = await ort.InferenceSession.create(stepPath);
const state = readTensors(ort, await readFile(stepPath.replace(/\.onnx$/, ".safetensors")));
const data = readTensors(ort, await readFile(dataPath));

for (let epoch = 1; epoch <= Number(epochs); epoch++) {
  let report;
  for (const batch of batches(ort, data, Number(size))) report = await step(session, state, batch);
  console.log(JSON.stringify({ epoch, ...report }));
}
await writeFile(checkpointPath, writeTensors(state).stream());
