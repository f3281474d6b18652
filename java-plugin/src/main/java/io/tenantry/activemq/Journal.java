package io.tenantry.activemq;

import io.tenantry.TenantryException;
import io.tenantry.internal.Native;
import io.tenantry.internal.Purge;
import java.io.File;
import java.io.IOException;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.util.SubscriptionKey;

/**
 * What the plugin stores beside ActiveMQ's own store: who holds each durable subscription, and
 * which purges it has carried out.
 *
 * <p>The file starts with a line that gives its version. Each later line replaces any earlier one
 * about the same thing, and its fields are URL-encoded. The file is written anew when most of its
 * lines have been replaced.
 */
final class Journal {
  private static final String FILE = "tenantry-journal";
  private static final String HEADER = "tenantry-journal 1";
  private static final int SPARE_LINES = 1000;

  /** One durable subscription. */
  private static final class Durable {
    final String holder;

    /** When it was made, in milliseconds, or 0 if that was before the plugin recorded it. */
    final long madeAt;

    Durable(String holder, long madeAt) {
      this.holder = holder;
      this.madeAt = madeAt;
    }
  }

  /** Null for a broker that stores nothing. */
  private final Path file;

  private final Map<SubscriptionKey, Durable> durables = new ConcurrentHashMap<>();
  private final Map<String, Long> purges = new ConcurrentHashMap<>();
  private long lines;

  /** The file lies with the store, so that a standby which takes over the store has it too. */
  Journal(BrokerService service) throws IOException {
    File store = service.isPersistent() ? service.getPersistenceAdapter().getDirectory() : null;
    File directory = store == null ? service.getBrokerDataDirectory() : store;
    file = service.isPersistent() ? directory.toPath().resolve(FILE) : null;
    if (file != null && Files.exists(file)) {
      read();
    }
  }

  private void read() throws IOException {
    String text = Files.readString(file, StandardCharsets.ISO_8859_1);
    // Anything after the last line feed is from a write that did not finish.
    String[] whole = text.substring(0, text.lastIndexOf('\n') + 1).split("\r?\n");
    if (!HEADER.equals(whole[0])) {
      throw new IOException(
          file + " is damaged, or from a later release of Tenantry; restore it, or upgrade");
    }
    for (lines = 1; lines < whole.length; lines++) {
      try {
        apply(
            Stream.of(whole[(int) lines].split(" ", -1))
                .map(it -> URLDecoder.decode(it, StandardCharsets.UTF_8))
                .toArray(String[]::new));
      } catch (IllegalArgumentException | IndexOutOfBoundsException | TenantryException damage) {
        throw new IOException(
            "line "
                + (lines + 1)
                + " of "
                + file
                + " is damaged; restore the file, or delete that line",
            damage);
      }
    }
    if (!text.endsWith("\n")) {
      rewrite();
    }
  }

  private void apply(String[] fields) {
    switch (fields[0]) {
      case "durable":
        // This call refuses a holder that the core cannot read.
        Native.holderTenant(fields[4]);
        durables.put(
            new SubscriptionKey(fields[1], fields[2]),
            new Durable(fields[4], Long.parseLong(fields[3])));
        break;
      case "purged":
        purges.put(fields[1], Long.valueOf(fields[2]));
        break;
      default:
        throw new IllegalArgumentException("unknown kind of line");
    }
  }

  /**
   * A subscription that was made before the plugin recorded holders is known by its client id
   * alone.
   */
  String holderOf(SubscriptionKey key) {
    return durables.computeIfAbsent(
            key, unused -> new Durable(Native.holderOfClientId(key.getClientId()), 0))
        .holder;
  }

  long madeAt(SubscriptionKey key) {
    Durable durable = durables.get(key);
    return durable == null ? 0 : durable.madeAt;
  }

  /** Records who is about to make or resume a durable subscription. */
  void hold(SubscriptionKey key, String holder, boolean isNew) throws IOException {
    if (isNew || !holder.equals(holderOf(key))) {
      Durable durable = new Durable(holder, isNew ? System.currentTimeMillis() : madeAt(key));
      durables.put(key, durable);
      append(lineFor(key, durable));
    }
  }

  /**
   * Its line stays until the file is written anew, and does no harm, since a new subscription gets
   * a new one.
   */
  void forget(SubscriptionKey key) {
    durables.remove(key);
  }

  void forgetAllBut(Set<SubscriptionKey> existing) {
    durables.keySet().retainAll(existing);
  }

  boolean hasCarriedOut(Purge purge) {
    return purges.getOrDefault(purge.tenant, 0L) >= purge.number;
  }

  void carriedOut(Purge purge) throws IOException {
    append(line("purged", purge.tenant, purge.number));
    purges.put(purge.tenant, purge.number);
  }

  private static String lineFor(SubscriptionKey key, Durable durable) {
    return line(
        "durable", key.getClientId(), key.getSubscriptionName(), durable.madeAt, durable.holder);
  }

  private static String line(Object... fields) {
    return Stream.of(fields)
        .map(it -> URLEncoder.encode(it.toString(), StandardCharsets.UTF_8))
        .collect(Collectors.joining(" ", "", "\n"));
  }

  private synchronized void append(String line) throws IOException {
    if (file == null) {
      return;
    }
    if (lines == 0 || lines > 2L * (durables.size() + purges.size()) + SPARE_LINES) {
      rewrite();
    }
    // If this write fails part of the way, the next one starts a new file.
    long before = lines;
    lines = 0;
    Files.writeString(file, line, StandardOpenOption.APPEND, StandardOpenOption.DSYNC);
    lines = before + 1;
  }

  private void rewrite() throws IOException {
    StringBuilder text = new StringBuilder(HEADER + "\n");
    durables.forEach((key, durable) -> text.append(lineFor(key, durable)));
    purges.forEach((tenant, number) -> text.append(line("purged", tenant, number)));
    Path draft = Files.createDirectories(file.getParent()).resolve(FILE + ".new");
    Files.writeString(
        draft,
        text,
        StandardOpenOption.CREATE,
        StandardOpenOption.TRUNCATE_EXISTING,
        StandardOpenOption.DSYNC);
    Files.move(draft, file, StandardCopyOption.ATOMIC_MOVE);
    try (FileChannel directory = FileChannel.open(file.getParent())) {
      directory.force(true);
    }
    lines = 1 + durables.size() + purges.size();
  }
}
