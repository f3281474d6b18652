// One stomp.js connection, driven by JSON lines on standard input. What the broker sends comes out the same way.
"use strict";

const fs = require("node:fs");
const readline = require("node:readline");
const tls = require("node:tls");
const { Client, Versions } = require("@stomp/stompjs");

const options = JSON.parse(process.argv[2]);

function report({ command, headers, binaryBody }) {
  console.log(JSON.stringify({ command, headers, body: Buffer.from(binaryBody).toString("base64") }));
}

// stomp.js expects a WebSocket, so this gives a TLS socket that shape.
function openSocket() {
  const [key, cert, ca] = options.files.map((file) => fs.readFileSync(file));
  const socket = tls.connect({ host: "127.0.0.1", port: options.port, key, cert, ca });
  const shape = { readyState: 0, send: (data) => socket.write(Buffer.from(data)), close: () => socket.end() };
  socket.setNoDelay(true);
  socket.on("secureConnect", () => {
    shape.readyState = 1;
    shape.onopen();
  });
  socket.on("data", (data) => shape.onmessage({ data: new Uint8Array(data).buffer }));
  socket.on("error", (error) => console.error(error.message));
  socket.on("close", () => process.stdout.write("", () => process.exit()));
  return shape;
}

const client = new Client({
  webSocketFactory: openSocket,
  stompVersions: new Versions([options.version]),
  connectHeaders: options.headers,
  heartbeatIncoming: 0,
  heartbeatOutgoing: 0,
  reconnectDelay: 0,
  onConnect: report,
  onStompError: report,
  onUnhandledMessage: report,
  onUnhandledReceipt: report,
});

function settle(method, { message, ...headers }) {
  client[method](options.version === "1.2" ? message.ack : message["message-id"], message.subscription, headers);
}

const commands = {
  SEND: ({ destination, ...headers }, { text, bytes }) =>
    bytes === undefined
      ? client.publish({ destination, headers, body: text, skipContentLengthHeader: true })
      : client.publish({ destination, headers, binaryBody: Buffer.from(bytes, "base64") }),
  SUBSCRIBE: ({ destination, ...headers }) => client.subscribe(destination, report, headers),
  UNSUBSCRIBE: ({ id, ...headers }) => client.unsubscribe(id, headers),
  ACK: (headers) => settle("ack", headers),
  NACK: (headers) => settle("nack", headers),
  BEGIN: ({ transaction }) => client.begin(transaction),
  COMMIT: ({ transaction }) => client.commit(transaction),
  ABORT: ({ transaction }) => client.abort(transaction),
};

readline
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const { command, headers, body } = JSON.parse(line);
    commands[command](headers, body);
  })
  .on("close", () => client.deactivate());
client.activate();
