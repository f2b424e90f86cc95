<?php

// A producer, a group worker and a tailing reader in phpredis, for `braid-lab interop`.

declare(strict_types=1);

[, $role, $port, $key] = $argv;
$redis = new Redis();
$redis->connect('127.0.0.1', (int) $port);

// phpredis turns most error replies into `false`.
$checkReply = fn ($reply) => $reply !== false ? $reply : throw new Exception($redis->getLastError() ?? 'no reply');

if ($role === 'produce') {
    for ($number = 0;; $number++) {
        echo $checkReply($redis->xAdd($key, '*', ['n' => $number])) . " $number\n";
    }
} elseif ($role === 'work') {
    $checkReply($redis->xGroup('CREATE', $key, 'workers', '$', true));
    while (true) {
        $entries = $checkReply($redis->xReadGroup('workers', 'php', [$key => '>'], 10, 1000))[$key] ?? [];
        foreach ($entries as $id => $fields) {
            echo "$id {$fields['n']}\n";
        }
        if ($entries && $checkReply($redis->xAck($key, 'workers', array_keys($entries))) !== count($entries)) {
            throw new Exception('an entry was not pending');
        }
    }
} else {
    $lastId = '0';
    while (true) {
        foreach ($checkReply($redis->xRead([$key => $lastId], 100, 1000))[$key] ?? [] as $id => $fields) {
            echo "$id {$fields['n']}\n";
            $lastId = $id;
        }
    }
}
