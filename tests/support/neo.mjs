// Calls Neo's own services for tests/support/neo.py. Usage: node neo.mjs CHECKOUT RESPONSE_FD
// Each input line is a list of [caller, "Service.method", ...arguments], and gets one response.
import {writeSync} from 'node:fs';
import {createInterface} from 'node:readline';
import {pathToFileURL} from 'node:url';

const [checkout, responseFd] = process.argv.slice(2);
const loadModule = async path => (await import(pathToFileURL(`${checkout}/${path}.mjs`))).default;

for (const path of ['src/Neo', 'src/core/_export', 'src/manager/Instance']) await loadModule(path);
const context = await loadModule('ai/mcp/server/shared/services/RequestContextService');
const services = {};
for (const name of ['Graph', 'Mailbox', 'Permission', 'WakeSubscription']) {
    services[name] = await loadModule(`ai/services/memory-core/${name}Service`);
}
await services.Graph.ready();

// Runs any statement on the connection of Neo, and so on the SQLite version that it bundles.
services.SQLite = {
    run(sql, ...values) {
        const statement = services.Graph.requireDb().storage.db.prepare(sql);
        return statement.reader ? statement.raw().all(values) : statement.run(values).changes;
    }
};

function callService([caller, name, ...args]) {
    const [service, method] = name.split('.');
    const runMethod = () => services[service][method](...args);
    return caller ? context.run({agentIdentityNodeId: caller, userId: caller.slice(1)}, runMethod) : runMethod();
}

for await (const line of createInterface({input: process.stdin})) {
    const calls = JSON.parse(line), response = {results: []};
    const startedAt = performance.now(), cpu = process.cpuUsage();
    try {
        for (const request of calls) response.results.push(await callService(request));
    } catch (error) {
        response.error = error.message;
    }
    const {user, system} = process.cpuUsage(cpu);
    Object.assign(response, {seconds: (performance.now() - startedAt) / 1e3, cpu: (user + system) / 1e6});
    for (let unwritten = Buffer.from(JSON.stringify(response) + '\n'); unwritten.length;) {
        unwritten = unwritten.subarray(writeSync(Number(responseFd), unwritten));
    }
}
process.exit(0);
