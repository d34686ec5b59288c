import { type ChildProcess, fork } from "node:child_process";
import { join } from "node:path";

import type { Handlers } from "./replica.ts";

/** Runs `replica.ts`. After a kill it starts it again, and repeats the unanswered requests. */
export class ReplicaProcess {
  readonly #args: string[];
  readonly #requests = new Map<number, { message: unknown[]; resolve: (result: never) => void }>();
  #nextId = 0;
  #child: ChildProcess;
  #isReady = false;

  constructor(args: string[]) {
    this.#args = args;
    this.#child = this.#start();
  }

  request<Name extends keyof Handlers>(
    name: Name,
    ...args: Parameters<Handlers[Name]>
  ): Promise<Awaited<ReturnType<Handlers[Name]>>> {
    const id = this.#nextId++;
    const message = [id, name, ...args];
    if (this.#isReady) this.#child.send(message);
    return new Promise((resolve) => this.#requests.set(id, { message, resolve }));
  }

  async killAndRestart(): Promise<void> {
    await this.kill();
    this.#child = this.#start();
  }

  async kill(): Promise<void> {
    this.#isReady = false;
    // Writing to the killed process's channel can fail.
    this.#child.removeAllListeners().on("error", () => undefined);
    const exited = new Promise((resolve) => this.#child.once("exit", resolve));
    if (this.#child.kill("SIGKILL")) await exited;
  }

  #start(): ChildProcess {
    const child = fork(join(import.meta.dirname, "replica.ts"), this.#args);
    child.on("message", (response: "ready" | [number, never]) => {
      if (response === "ready") {
        this.#isReady = true;
        for (const { message } of this.#requests.values()) child.send(message);
      } else {
        this.#requests.get(response[0])?.resolve(response[1]);
        this.#requests.delete(response[0]);
      }
    });
    return child.on("exit", (status, signal) => {
      throw new Error(`a replica exited with ${String(status ?? signal)}`);
    });
  }
}
