// Generates from a folder with transformers.js. The text must be that of generate_optimum.py.
//
//     npm install @huggingface/transformers
//     node scripts/generate_js.mjs FOLDER

import path from "node:path";
import { env, pipeline } from "@huggingface/transformers";

const prompts = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"];
const folder = path.resolve(process.argv[2]);
env.allowRemoteModels = false;
env.localModelPath = path.dirname(folder);

const generate = await pipeline("text-generation", path.basename(folder));
for (const prompt of prompts) {
  const [result] = await generate(prompt, { max_new_tokens: 32, do_sample: false });
  console.log(result.generated_text);
}
