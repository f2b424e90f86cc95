// A producer, a group worker and a tailing reader in node-redis, for `braid-lab interop`.
'use strict';

const assert = require('assert');
const { createClient } = require('redis');

const getEntries = (reply) => (reply ? reply[0].messages : []);

const roles = {
  async produce(client, key) {
    for (let number = 0; ; number++) {
      console.log(`${await client.xAdd(key, '*', { n: String(number) })} ${number}`);
    }
  },

  async work(client, key) {
    await client.xGroupCreate(key, 'workers', '$', { MKSTREAM: true });
    const options = { COUNT: 10, BLOCK: 1000 };
    for (;;) {
      const batch = getEntries(await client.xReadGroup('workers', 'node', { key, id: '>' }, options));
      // node-redis reads this reply by position.
      const [group] = await client.xInfoGroups(key);
      assert.deepStrictEqual([group.name, group.pending], ['workers', batch.length]);
      for (const { id, message } of batch) {
        console.log(`${id} ${message.n}`);
        assert.strictEqual(await client.xAck(key, 'workers', id), 1);
      }
    }
  },

  async tail(client, key) {
    for (let lastId = '0'; ; ) {
      for (const { id, message } of getEntries(await client.xRead({ key, id: lastId }, { BLOCK: 0 }))) {
        console.log(`${id} ${message.n}`);
        lastId = id;
      }
    }
  },
};

const [role, port, stream] = process.argv.slice(2);
const connection = createClient({ url: `redis://127.0.0.1:${port}` });
connection.connect().then(() => roles[role](connection, stream));
