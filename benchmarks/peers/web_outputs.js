// Prints the outputs of an ONNX file in onnxruntime-web's WebAssembly backend.
// Arguments: the folder that it is installed in, the file, raw pixels, their shape.
const fs = require("fs");
const [folder, path, pixels, shape] = process.argv.slice(2);
const ort = require(require.resolve("onnxruntime-web", { paths: [folder] }));

(async () => {
  const session = await ort.InferenceSession.create(fs.readFileSync(path), { executionProviders: ["wasm"] });
  const images = new ort.Tensor("uint8", new Uint8Array(fs.readFileSync(pixels)), JSON.parse(shape));
  const results = Object.entries(await session.run({ images }));
  const outputs = results.map(([name, each]) => [name, { shape: each.dims, values: Array.from(each.data, Number) }]);
  console.log(JSON.stringify({ outputs: Object.fromEntries(outputs) }));
})();
