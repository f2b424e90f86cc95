<?php

// A producer and a worker in Symfony Messenger, for `braid-lab interop --queue delayed`.
//
// Some jobs are delayed, and some fail on their first attempt. The worker prints a job once it and all
// before it are done, so the run stops at a job that is lost or never retried.

declare(strict_types=1);

use Psr\Container\ContainerInterface;
use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\Messenger\Bridge\Redis\Transport\RedisTransportFactory;
use Symfony\Component\Messenger\Event\WorkerMessageFailedEvent;
use Symfony\Component\Messenger\Event\WorkerMessageHandledEvent;
use Symfony\Component\Messenger\EventListener\SendFailedMessageForRetryListener;
use Symfony\Component\Messenger\Handler\HandlersLocator;
use Symfony\Component\Messenger\MessageBus;
use Symfony\Component\Messenger\Middleware\HandleMessageMiddleware;
use Symfony\Component\Messenger\Middleware\SendMessageMiddleware;
use Symfony\Component\Messenger\Retry\MultiplierRetryStrategy;
use Symfony\Component\Messenger\Stamp\DelayStamp;
use Symfony\Component\Messenger\Stamp\RedeliveryStamp;
use Symfony\Component\Messenger\Transport\Sender\SendersLocator;
use Symfony\Component\Messenger\Transport\Serialization\PhpSerializer;
use Symfony\Component\Messenger\Worker;

require 'Psr/Container/autoload.php';
require 'Symfony/Component/EventDispatcher/autoload.php';
require 'Symfony/Component/Messenger/autoload.php';

[, $role, $port, $key] = $argv;
$delayMs = 300;
$retryMs = 100;
$nowMs = fn (): int => (int) (microtime(true) * 1000);
$failsOnce = fn (stdClass $job): bool => $job->number % 7 === 3;

// Messenger looks its services up by the transport's name, and there is only one transport.
$container = fn (object $service) => new class ($service) implements ContainerInterface {
    public function __construct(private object $service)
    {
    }

    public function has(string $id): bool
    {
        return $id === 'jobs';
    }

    public function get(string $id): object
    {
        return $this->service;
    }
};

$transport = (new RedisTransportFactory())->createTransport(
    "redis://127.0.0.1:$port/$key/workers/symfony",
    ['delete_after_ack' => true],
    new PhpSerializer(),
);
$senders = $container($transport);

$failedAtMs = [];
$handler = function (stdClass $job) use ($nowMs, $failsOnce, $retryMs, &$failedAtMs): void {
    $failedAt = $failedAtMs[$job->number] ?? null;
    // Messenger and this script round timestamps differently.
    if ($nowMs() + 1 < ($failedAt === null ? $job->dueMs : $failedAt + $retryMs)) {
        exit("job $job->number was delivered before its due time\n");
    }
    if ($failsOnce($job) && $failedAt === null) {
        $failedAtMs[$job->number] = $nowMs();
        throw new RuntimeException('the first attempt fails');
    }
};
$bus = new MessageBus([
    new SendMessageMiddleware(new SendersLocator([stdClass::class => ['jobs']], $senders)),
    new HandleMessageMiddleware(new HandlersLocator([stdClass::class => [$handler]])),
]);

if ($role === 'produce') {
    $redis = new Redis();
    $redis->connect('127.0.0.1', (int) $port);
    for ($number = 0;; $number++) {
        $delay = $number % 5 === 0 ? $delayMs : 0;
        $job = (object) ['number' => $number, 'dueMs' => $nowMs() + $delay];
        $bus->dispatch($job, $delay > 0 ? [new DelayStamp($delay)] : []);
        echo "sent $number\n";
        // A retry goes to the back of the queue, which must therefore stay short.
        do {
            usleep(10_000);
        } while ($redis->xLen($key) > 4);
    }
}

$done = [];
$next = 0;
$onHandled = function (WorkerMessageHandledEvent $event) use ($failsOnce, &$done, &$next): void {
    $job = $event->getEnvelope()->getMessage();
    $retries = RedeliveryStamp::getRetryCountFromEnvelope($event->getEnvelope());
    if (isset($done[$job->number]) || $retries !== (int) $failsOnce($job)) {
        exit("job $job->number was done twice, or after the wrong number of retries: $retries\n");
    }
    for ($done[$job->number] = true; isset($done[$next]); $next++) {
        echo "done $next\n";
    }
};
$onFailed = function (WorkerMessageFailedEvent $event): void {
    if (!$event->willRetry()) {
        exit("a job failed permanently: {$event->getThrowable()->getMessage()}\n");
    }
};

$events = new EventDispatcher();
$retryStrategies = $container(new MultiplierRetryStrategy(1, $retryMs));
$events->addSubscriber(new SendFailedMessageForRetryListener($senders, $retryStrategies));
$events->addListener(WorkerMessageHandledEvent::class, $onHandled);
$events->addListener(WorkerMessageFailedEvent::class, $onFailed);
(new Worker(['jobs' => $transport], $bus, $events))->run(['sleep' => 10_000]);
