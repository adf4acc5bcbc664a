// Runs one job, in Node or in a page. `read` and `write` take the name of a file of the job.
export async function runJob(ort, provider, read, write) {
  const cases = {};
  for (const line of new TextDecoder().decode(await read("inputs.txt")).trim().split("\n")) {
    const [name, input, dtype, ...shape] = line.split(" ");
    const bytes = await read(`${name}.${input}`);
    const data = dtype === "uint8" ? bytes : new Float32Array(bytes.buffer);
    (cases[name] ??= {})[input] = new ort.Tensor(dtype, data, shape.map(Number));
  }
  const options = { executionProviders: [provider], logSeverityLevel: 3 };
  const session = await ort.InferenceSession.create(await read("model.onnx"), options);
  for (const [name, feeds] of Object.entries(cases)) {
    for (const [output, { data }] of Object.entries(await session.run(feeds))) {
      await write(`${name}.${output}`, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    }
  }
  // The session is not released, so that the next one finds its shaders compiled.
  await write("done", new Uint8Array());
}
