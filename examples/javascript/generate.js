// Greedy generation from a bundle of a byte model, such as the demo's. index.html is the same as a page.
//
//   npm ci && node generate.js BUNDLE "Prince Andrew looked at" [MAX_TOKENS]
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { generate } from "./model.js";

const [bundle, prompt, maxTokens = "200"] = process.argv.slice(2);
try {
  if (prompt === undefined || !/^\d+$/.test(maxTokens)) {
    throw new Error("give: node generate.js BUNDLE PROMPT [MAX_TOKENS]");
  }
  const read = (name) => readFile(join(bundle, name));
  for await (const text of generate(read, prompt, Number(maxTokens))) process.stdout.write(text);
  process.stdout.write("\n");
} catch (error) {
  console.error(`Error: ${error.message}`);
  process.exitCode = 2;
}
