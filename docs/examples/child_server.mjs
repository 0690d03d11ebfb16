// Run the server as a child of Electron's main process, or of Node: node child_server.mjs [FLAGS].
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

async function startServer(flags, onProgress) {
  const key = randomUUID(); // so that no other program on the machine can use it
  const child = spawn("minicpm-edge", ["serve", "--port", "0", "--exit-with-parent", ...flags], {
    env: { ...process.env, MINICPM_EDGE_API_KEY: key },
    stdio: ["ignore", "pipe", "inherit"],
  });
  const ended = new Promise((_, reject) => {
    child.on("error", reject).on("exit", () => reject(new Error("The server ended. Its log says why.")));
  });
  const firstLine = new Promise((resolve) => createInterface(child.stdout).once("line", resolve));
  const url = (await Promise.race([firstLine, ended])).split(" ").at(-1);
  while (true) {
    const health = await Promise.race([fetch(`${url}/health`), ended]);
    if (health.ok) return { url, key, stop: () => child.kill() };
    onProgress(await health.json());
    await sleep(250);
  }
}

const server = await startServer(process.argv.slice(2), ({ state, progress }) => console.error(state, progress ?? ""));
const answer = await fetch(`${server.url}/v1/chat/completions`, {
  method: "POST",
  headers: { "Content-Type": "application/json", Authorization: `Bearer ${server.key}` },
  body: JSON.stringify({ messages: [{ role: "user", content: "Hello" }] }),
});
console.log((await answer.json()).choices[0].message.content);
server.stop();
