// A solver for WebGPU, written by Caspar. It needs @name@.bin beside it, and nothing else.
//
//   import { load } from "./@name@.js";
//   const solver = await load();
//   const result = await solver.solve({ x0: { name: values }, params: { name: values }, maxIter: 50 });
//   result.success, result.status, result.cost, result.nit, result.x.name

const LIMITS = { maxIter: "max_iter", tol: "tol", tolGrad: "tol_grad", timeLimit: "time_limit" };

/** Rejects, with a message for the page's reader, if the browser has no WebGPU. */
export async function load() {
  if (!globalThis.navigator?.gpu) {
    throw new Error(
      globalThis.isSecureContext === false
        ? "WebGPU is only for pages that come over HTTPS or from localhost."
        : "This browser has no WebGPU. Try a recent Chrome, Edge, Firefox or Safari.",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("This browser has no WebGPU on this device. It may be switched off in its settings.");
  const response = await fetch(new URL("@name@.bin", import.meta.url));
  if (!response.ok) throw new Error(`@name@.bin cannot be fetched: ${response.status} ${response.statusText}`);
  const data = await response.arrayBuffer();
  if (data.byteLength !== PROGRAM.bytes) throw new Error("@name@.bin is cut short, or is from another export.");
  const device = await adapter.requestDevice();
  return checked(device, () => new Solver(device, data));
}

/** WebGPU goes on silently after an error, so whatever uses the device runs in here. */
async function checked(device, work) {
  const filters = ["validation", "out-of-memory", "internal"];
  filters.forEach((filter) => device.pushErrorScope(filter));
  try {
    return await work();
  } finally {
    const error = (await Promise.all(filters.map(() => device.popErrorScope()))).find(Boolean);
    if (error) throw new Error(`WebGPU has failed: ${error.message}`);
  }
}

/** The blocks that may run from one on. A branch or a loop is left out until the program has reached it. */
function* expectedPath(at, reached) {
  const trips = new Map();
  while (at < PROGRAM.blocks.length) {
    yield at;
    const { taken, passed, outermost } = PROGRAM.blocks[at];
    if (taken > at) {
      at = reached.has(taken) ? taken : passed;
    } else {
      trips.set(at, ((trips.get(at) ?? 0) + 1) % PROGRAM.pace.trips);
      at = outermost || trips.get(at) ? taken : passed;
    }
  }
}

function fits(value, [length, ...rest]) {
  return Array.isArray(value) ? value.length === length && value.every((row) => fits(row, rest)) : length === undefined;
}

class Solver {
  /** The shape of each unknown and each parameter, by name. Values are flat, with the last axis running fastest. */
  unknowns = Object.fromEntries(PROGRAM.unknowns.arrays.map(({ name, shape }) => [name, shape]));
  parameters = Object.fromEntries(PROGRAM.parameters.arrays.map(({ name, shape }) => [name, shape]));

  #device;
  #data;
  #banks;
  #pipelines = [];
  #dispatches = [];
  #reached = new Set();
  #destroyed = false;
  #latest = Promise.resolve();
  /** The start of the clock, in milliseconds. It stops while shaders are built. */
  #epoch = performance.now();

  constructor(device, data) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    this.#device = device;
    this.#data = data;
    this.#banks = PROGRAM.banks.map((size) => device.createBuffer({ size, usage }));
    for (const place of PROGRAM.filled) this.#write(place, this.#stored(Uint8Array, place.data));
  }

  /**
   * `x0` and `params` give values by name, for this call; the rest keep those that they had at the export.
   * `maxIter`, `tol`, `tolGrad` and `timeLimit` are as in Python, and an AbortSignal `signal` cancels.
   */
  async solve({ x0 = {}, params = {}, signal, ...limits } = {}) {
    const state = this.#stored(Float64Array, PROGRAM.state.data).slice();
    for (const [name, value] of Object.entries(limits)) {
      if (!Object.hasOwn(LIMITS, name)) throw new TypeError(`solve has no option "${name}"`);
      if (value === undefined) continue;
      if (typeof value !== "number" || !(value >= 0)) throw new RangeError(`${name} must be a number from 0 on`);
      state[PROGRAM.limits[LIMITS[name]]] = value;
    }
    // They are copied now, since the caller may change them before this call has its turn.
    const given = [this.#flat(PROGRAM.unknowns, x0, "unknown"), this.#flat(PROGRAM.parameters, params, "free parameter")];
    const result = this.#latest.then(() => {
      if (this.#destroyed) throw new Error("The solver has been destroyed.");
      return checked(this.#device, () => this.#solve(state, ...given, signal));
    });
    this.#latest = result.catch(() => {}); // calls take turns, and each caller hears of its own failure
    return result;
  }

  /** Give back the GPU's memory. */
  destroy() {
    this.#destroyed = true;
    this.#device.destroy();
  }

  async #solve(state, x, params, signal) {
    this.#place(PROGRAM.unknowns, x);
    this.#place(PROGRAM.parameters, params);
    for (const place of PROGRAM.filled) if (place.changes) this.#write(place, this.#stored(Uint8Array, place.data));
    this.#write(PROGRAM.state, state);

    const { arrays, holders } = PROGRAM.unknowns;
    let ended, held;
    do {
      await this.#run(signal);
      [ended, ...held] = (await this.#read([PROGRAM.state, ...holders])).map((bytes) => new Float64Array(bytes));
    } while (!ended[0]); // it returns with no reason where it has left a saddle
    holders.forEach((holder, k) => {
      for (const [place, length, entry] of this.#runs(holder)) x.set(held[k].subarray(place, place + length), entry);
    });
    const outcome = Object.fromEntries(PROGRAM.outcome.map((name, slot) => [name, ended[slot]]));
    const status = PROGRAM.statuses[outcome.reason];
    return {
      status,
      success: status === "converged",
      cost: outcome.cost,
      initialCost: outcome.initial_cost,
      optimality: outcome.optimality,
      violation: outcome.violation,
      nit: outcome.nit,
      x: Object.fromEntries(arrays.map(({ name, start, size }) => [name, x.subarray(start, start + size)])),
    };
  }

  /** The unknowns or the parameters, end to end. */
  #flat({ arrays, first }, given, kind) {
    if (typeof given !== "object" || given === null) throw new TypeError(`Give each ${kind} by its name`);
    const flat = this.#stored(Float64Array, first).slice();
    for (const [name, value] of given instanceof Map ? given : Object.entries(given)) {
      const [array, another] = arrays.filter((x) => x.name === name);
      if (!array || another) throw new TypeError(`There is ${array ? "more than one" : "no"} ${kind} named "${name}"`);
      const values = Array.isArray(value) ? value.flat(Infinity) : ArrayBuffer.isView(value) ? value : [value];
      if (Array.isArray(values) && values.some((x) => typeof x !== "number")) {
        throw new TypeError(`"${name}" must hold numbers`);
      }
      if (values.length !== array.size) {
        throw new RangeError(`"${name}" has ${array.size} entries, and was given ${values.length}`);
      }
      if (Array.isArray(value) && value.some(Array.isArray) && !fits(value, array.shape)) {
        throw new RangeError(`"${name}" must be flat, or have the shape [${array.shape}]`);
      }
      flat.set(values, array.start);
    }
    return flat;
  }

  #place({ holders }, flat) {
    for (const holder of holders) {
      const values = new Float64Array(holder.size / 8);
      values.set(this.#stored(Float64Array, holder.around));
      for (const [place, length, entry] of this.#runs(holder)) values.set(flat.subarray(entry, entry + length), place);
      this.#write(holder, values);
    }
  }

  *#runs(holder) {
    const runs = this.#stored(Uint32Array, holder.runs);
    for (let k = 0; k < runs.length; k += 3) yield runs.subarray(k, k + 3);
  }

  /** A dispatch does nothing unless the program's counter is at its block, so many are submitted for one read-back. */
  async #run(signal) {
    const { counter, fault, clock, request, pace } = PROGRAM;
    const now = () => (performance.now() - this.#epoch) / 1000;
    for (const place of [counter, fault]) this.#write(place, new Int32Array(1));
    for (let at = 0, submissions = pace.fewest; at < PROGRAM.blocks.length; ) {
      const began = now();
      const path = [];
      for (const block of expectedPath(at, this.#reached.add(at))) {
        if (path.push(block) === submissions * pace.blocks) break;
      }
      await this.#prepare(path);
      this.#write(clock, Float64Array.of(began));
      this.#write(request, Float64Array.of(signal?.aborted ? PROGRAM.cancelled : 0));
      const encoder = this.#device.createCommandEncoder();
      const pass = encoder.beginComputePass();
      for (const { pipeline, bindings, workgroups } of path.flatMap((block) => this.#dispatches[block])) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindings);
        pass.dispatchWorkgroups(workgroups);
      }
      pass.end();
      this.#device.queue.submit([encoder.finish()]);
      const [[next], [faulty]] = (await this.#read([counter, fault])).map((bytes) => new Int32Array(bytes));
      if (faulty) throw new Error("The WebGPU driver has cut a long loop short.");
      if (next === 0) throw new Error("WebGPU has run nothing.");
      at = next;
      submissions = now() - began < pace.patience ? Math.min(2 * submissions, pace.most) : Math.ceil(submissions / 2);
    }
  }

  /** A block's shaders are built when it is first expected to run, as most solves leave some out. */
  async #prepare(path) {
    const began = performance.now();
    const missing = [...new Set(path)].filter((block) => !this.#dispatches[block]);
    await Promise.all(
      missing.map(async (block) => {
        const { shaders, arguments: words } = PROGRAM.blocks[block];
        this.#dispatches[block] = await Promise.all(shaders.map((shader, k) => this.#dispatch(shader, words[k])));
      }),
    );
    this.#epoch += performance.now() - began;
  }

  async #dispatch(shader, words) {
    const device = this.#device;
    const { banks, workgroups } = PROGRAM.shaders[shader];
    const pipeline = await (this.#pipelines[shader] ??= this.#pipeline(PROGRAM.shaders[shader]));
    const uniform = device.createBuffer({ size: 4 * words.length, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });
    device.queue.writeBuffer(uniform, 0, Uint32Array.from(words));
    const buffers = [uniform, ...banks.map((bank) => this.#banks[bank])];
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    return { pipeline, workgroups, bindings: device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }) };
  }

  #pipeline({ source, writes }) {
    const device = this.#device;
    const types = ["uniform", ...writes.map((written) => (written ? "storage" : "read-only-storage"))];
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    return device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] }),
      compute: { module: device.createShaderModule({ code: PROGRAM.prelude + source }), entryPoint: "main" },
    });
  }

  #stored(Type, [start, end]) {
    return new Type(this.#data, start, (end - start) / Type.BYTES_PER_ELEMENT);
  }

  #write({ bank, offset }, values) {
    this.#device.queue.writeBuffer(this.#banks[bank], offset, values);
  }

  /** Wait for all that has been submitted, and return the bytes of some places. */
  async #read(places) {
    const ends = [0];
    for (const { size } of places) ends.push(ends.at(-1) + size);
    const staging = this.#device.createBuffer({ size: ends.at(-1), usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    const encoder = this.#device.createCommandEncoder();
    places.forEach(({ bank, offset, size }, k) => encoder.copyBufferToBuffer(this.#banks[bank], offset, staging, ends[k], size));
    this.#device.queue.submit([encoder.finish()]);
    await staging.mapAsync(GPUMapMode.READ);
    const mapped = staging.getMappedRange();
    const copies = places.map((_, k) => mapped.slice(ends[k], ends[k + 1]));
    staging.destroy();
    return copies;
  }
}

const PROGRAM = @program@;
