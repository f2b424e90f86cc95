package braid;

import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.atomic.LongAdder;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * The Kafka client of {@code braid-lab bench-kafka}, which passes the components as system
 * properties. Each run fills a new topic, consumes it, and prints both rates in entries per second.
 *
 * @param clientCount the number of producers, of consumers and of partitions
 * @param commitEntries the maximum number of entries per offset commit
 */
record KafkaBenchmark(
    String brokers,
    int runCount,
    int clientCount,
    long entryCount,
    byte[] value,
    int commitEntries,
    int batchBytes,
    int lingerMs) {
  private static final short REPLICA_COUNT = 3;
  private static final Duration TIMEOUT = Duration.ofSeconds(60);
  private static final Duration BROKER_POLL_INTERVAL = Duration.ofMillis(200);

  /** The total number of entries that concurrent clients processed, and their rate. */
  private record Measurement(long entryCount, double entriesPerSecond) {}

  static void main() throws Exception {
    new KafkaBenchmark(
            System.getProperty("brokers"),
            Integer.getInteger("runs"),
            Integer.getInteger("clients"),
            Long.getLong("entries"),
            System.getProperty("value").getBytes(StandardCharsets.UTF_8),
            Integer.getInteger("commitEntries"),
            Integer.getInteger("batchBytes"),
            Integer.getInteger("lingerMs"))
        .run();
  }

  private void run() throws Exception {
    try (var admin = Admin.create(Map.of("bootstrap.servers", brokers))) {
      waitForBrokers(admin);
      for (int runIndex = 0; runIndex < runCount; runIndex++) {
        var topic = "bench-" + runIndex;
        admin.createTopics(List.of(new NewTopic(topic, clientCount, REPLICA_COUNT))).all().get();
        var produced = measureProducers(topic);
        var consumed = measureConsumers(topic);
        // Each producer also sent one untimed entry to each partition.
        checkCount(
            "consumed",
            consumed.entryCount(),
            produced.entryCount() + (long) clientCount * clientCount);
        IO.println(produced.entriesPerSecond() + " " + consumed.entriesPerSecond());
      }
    }
  }

  private static void waitForBrokers(Admin admin) throws Exception {
    var deadline = Instant.now().plus(TIMEOUT);
    while (admin.describeCluster().nodes().get().size() < REPLICA_COUNT) {
      if (Instant.now().isAfter(deadline)) {
        throw new IllegalStateException("the brokers did not register within " + TIMEOUT);
      }
      Thread.sleep(BROKER_POLL_INTERVAL);
    }
  }

  private Measurement measureProducers(String topic) throws Exception {
    Map<String, Object> config =
        Map.of(
            "bootstrap.servers",
            brokers,
            "acks",
            "all",
            "enable.idempotence",
            true,
            "batch.size",
            batchBytes,
            "linger.ms",
            lingerMs,
            // Partitions of similar length keep every consumer busy until the end.
            "partitioner.adaptive.partitioning.enable",
            false);
    var tasks = new ArrayList<Callable<Long>>();
    var producers = new ArrayList<KafkaProducer<byte[], byte[]>>();
    try {
      for (int index = 0; index < clientCount; index++) {
        var producer =
            new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
        producers.add(producer);
        // Connects to every leader before the timing starts.
        for (int partition = 0; partition < clientCount; partition++) {
          producer.send(new ProducerRecord<>(topic, partition, null, value)).get();
        }
        tasks.add(() -> produceEntries(producer, topic));
      }
      return measureTasks(tasks);
    } finally {
      producers.forEach(KafkaProducer::close);
    }
  }

  /** Sends without waiting for acknowledgements, as far as the producer's buffer allows. */
  private long produceEntries(KafkaProducer<byte[], byte[]> producer, String topic)
      throws Exception {
    var acknowledgedCount = new LongAdder();
    var firstError = new AtomicReference<Exception>();
    Callback callback =
        (_, error) -> {
          if (error == null) {
            acknowledgedCount.increment();
          } else {
            firstError.compareAndSet(null, error);
          }
        };
    long sendCount = Math.ceilDiv(entryCount, clientCount);
    for (long index = 0; index < sendCount && firstError.get() == null; index++) {
      producer.send(new ProducerRecord<>(topic, value), callback);
    }
    producer.flush();
    if (firstError.get() != null) {
      throw firstError.get();
    }
    checkCount("acknowledged", acknowledgedCount.sum(), sendCount);
    return sendCount;
  }

  private Measurement measureConsumers(String topic) throws Exception {
    Map<String, Object> config =
        Map.of(
            "bootstrap.servers", brokers,
            "group.id", topic,
            "enable.auto.commit", false,
            "max.poll.records", commitEntries);
    var tasks = new ArrayList<Callable<Long>>();
    var consumers = new ArrayList<KafkaConsumer<byte[], byte[]>>();
    try {
      for (int index = 0; index < clientCount; index++) {
        var consumer =
            new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumers.add(consumer);
        // Static assignment and an initial commit keep rebalancing and the coordinator lookup out
        // of the timing.
        var partition = new TopicPartition(topic, index);
        consumer.assign(Set.of(partition));
        consumer.seek(partition, 0);
        consumer.commitSync();
        long endOffset = consumer.endOffsets(Set.of(partition)).get(partition);
        tasks.add(() -> consumeEntries(consumer, partition, endOffset));
      }
      return measureTasks(tasks);
    } finally {
      consumers.forEach(KafkaConsumer::close);
    }
  }

  /** Reads {@code partition} up to {@code endOffset}, and commits after each poll. */
  private long consumeEntries(
      KafkaConsumer<byte[], byte[]> consumer, TopicPartition partition, long endOffset) {
    long nextOffset = 0;
    while (nextOffset < endOffset) {
      var entries = consumer.poll(TIMEOUT);
      if (entries.isEmpty()) {
        throw new IllegalStateException("no entry from " + partition + " within " + TIMEOUT);
      }
      for (var entry : entries) {
        if (entry.offset() != nextOffset || entry.value().length != value.length) {
          throw new IllegalStateException("expected offset " + nextOffset + ", got " + entry);
        }
        nextOffset++;
      }
      consumer.commitSync();
    }
    checkCount(
        "committed", consumer.committed(Set.of(partition)).get(partition).offset(), endOffset);
    return nextOffset;
  }

  /** Runs each task on its own thread. A task returns the number of entries that it processed. */
  private static Measurement measureTasks(List<Callable<Long>> tasks) throws Exception {
    try (var executor = Executors.newFixedThreadPool(tasks.size())) {
      long startNanos = System.nanoTime();
      long totalCount = 0;
      for (var result : executor.invokeAll(tasks)) {
        totalCount += result.get();
      }
      return new Measurement(totalCount, totalCount * 1e9 / (System.nanoTime() - startNanos));
    }
  }

  private static void checkCount(String description, long actual, long expected) {
    if (actual != expected) {
      throw new IllegalStateException(
          "%d entries were %s, expected %d".formatted(actual, description, expected));
    }
  }
}
