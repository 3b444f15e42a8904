// Greedy generation from a bundle of a byte model, in Node or in a browser.
// `read(name)` gives the bytes of one of the bundle's files.
import * as ort from "onnxruntime-web";

const NEWLINE = 10;

export async function* generate(read, prompt, maxTokens) {
  const readJson = async (name) => JSON.parse(new TextDecoder().decode(await read(name)));
  const { graph, model } = await readJson("manifest.json");
  const vocabulary = await readJson("vocab.json");
  const fits = graph.input === "tokens" && graph.output === "log_probs";
  if (!fits || graph.precision !== "fp32" || vocabulary.kind !== "bytes") {
    throw new Error("this example takes an fp32 byte model; try: txl-export export demo -o BUNDLE");
  }
  const bytes = [...new TextEncoder().encode(prompt)];
  let unread = bytes
    .filter((byte) => !(vocabulary.drop_newlines && byte === NEWLINE))
    .map((byte) => vocabulary.values.indexOf(byte));
  if (!unread.length || unread.includes(-1)) {
    throw new Error("the prompt is empty, or has a byte that the vocabulary lacks; give another");
  }
  const session = await ort.InferenceSession.create(await read("model.onnx"), {
    externalData: [{ path: "weights.bin", data: await read("weights.bin") }],
  });

  // The state is every input that has a "new_" output. All zeros is a fresh stream.
  const state = {};
  for (const { name, dtype, shape } of graph.inputs) {
    if (!session.outputNames.includes(`new_${name}`)) continue;
    const dims = [1, ...shape.slice(1)];
    const Storage = dtype === "int64" ? BigInt64Array : Float32Array;
    state[name] = new ort.Tensor(dtype, new Storage(dims.reduce((a, b) => a * b)), dims);
  }

  // Reads a segment, and gives the log-probabilities of the token after it.
  async function step(ids) {
    const row = (values) =>
      new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
    const outputs = await session.run({ tokens: row(ids), lengths: row([ids.length]), ...state });
    for (const name in state) state[name] = outputs[`new_${name}`];
    return outputs.log_probs.data.subarray(-model.vocab_size);
  }

  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  for (let count = 0; count < maxTokens; count++) {
    let logProbs;
    while (unread.length) logProbs = await step(unread.splice(0, model.segment_len));
    const token = logProbs.reduce((best, value, id) => (value > logProbs[best] ? id : best), 0);
    yield decoder.decode(Uint8Array.of(vocabulary.values[token]), { stream: true });
    unread = [token];
  }
  yield decoder.decode();
}
