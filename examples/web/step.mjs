// Trains a step from its two files. `ort` is onnxruntime-web or onnxruntime-node; nothing else is needed.

const TYPES = {
  F32: ["float32", Float32Array],
  F64: ["float64", Float64Array],
  I32: ["int32", Int32Array],
  I64: ["int64", BigInt64Array],
  U8: ["uint8", Uint8Array],
  BOOL: ["bool", Uint8Array],
};

/** A safetensors file is the size of a JSON header as 8 bytes, the header, and then the data. */
export function readTensors(ort, bytes) {
  const size = Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
  const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(8, 8 + size)));
  const tensors = Object.entries(entries).map(([name, { dtype, shape, data_offsets: offsets }]) => {
    if (!(dtype in TYPES)) throw new Error(`${name} has the type ${dtype}, which this example does not read.`);
    const [type, TypedArray] = TYPES[dtype];
    const aligned = new Uint8Array(bytes.subarray(...offsets.map((offset) => 8 + size + offset)));
    return [name, new ort.Tensor(type, new TypedArray(aligned.buffer), shape)];
  });
  return Object.fromEntries(tensors);
}

/** Writes no metadata: an old checksum would no longer hold, and ortclip loads a state file that has none. */
export function writeTensors(tensors) {
  let end = 0;
  const entries = Object.entries(tensors).map(([name, { type, dims, data }]) => {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    return [name, { dtype, shape: dims, data_offsets: [end, (end += data.byteLength)] }];
  });
  const header = new TextEncoder().encode(JSON.stringify(Object.fromEntries(entries)));
  const size = new BigUint64Array([BigInt(header.length)]);
  return new Blob([size, header, ...Object.values(tensors).map(({ data }) => data)]);
}

/** The rows of `data` in order, `size` at a time. */
export function* batches(ort, data, size) {
  const rows = Object.values(data)[0].dims[0];
  for (let start = 0; start < rows; start += size) {
    const end = Math.min(start + size, rows);
    const slices = Object.entries(data).map(([name, { type, dims, data }]) => {
      const width = data.length / rows;
      return [name, new ort.Tensor(type, data.slice(start * width, end * width), [end - start, ...dims.slice(1)])];
    });
    yield Object.fromEntries(slices);
  }
}

/** One run is one step. Each tensor of the state is replaced by the output NAME.next, if there is one. */
export async function step(session, state, batch) {
  const outputs = await session.run({ ...state, ...batch });
  for (const name of Object.keys(state)) state[name] = outputs[`${name}.next`] ?? state[name];
  const reports = ["loss", "grad_norm", "loss_scale", "skipped", "updated"];
  return Object.fromEntries(reports.map((name) => [name, outputs[name].data[0]]));
}
