package io.tenantry.activemq;

import io.tenantry.Action;
import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Settings;
import io.tenantry.internal.Settings.Mode;
import io.tenantry.internal.Tls;
import io.tenantry.internal.Verdict;
import java.security.cert.X509Certificate;
import java.util.Objects;
import java.util.concurrent.atomic.LongAdder;
import org.apache.activemq.command.ActiveMQDestination;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Tells the operator: the broker's log, the audit log and the counters. The audit log's flood limit
 * governs both logs.
 */
final class Report {
  static final Logger LOG = LoggerFactory.getLogger(TenantryPlugin.class);

  final LongAdder refusals = new LongAdder();
  final LongAdder closures = new LongAdder();
  final LongAdder denials = new LongAdder();
  final LongAdder quarantines = new LongAdder();

  private final boolean auditOnly;
  private final boolean logAllow;
  private final Handle audit;

  Report(Settings settings, String auditFile) {
    auditOnly = settings.mode == Mode.AUDIT;
    logAllow = settings.logAllow;
    audit = new Handle(Native.auditOpen(auditFile));
  }

  static void fromNode(boolean warning, String line) {
    if (warning) {
      LOG.warn("Tenantry: {}", line);
    } else {
      LOG.info("Tenantry: {}", line);
    }
  }

  /** The chain and the address are null where they are not known. */
  void refused(X509Certificate[] chain, String remote, String reason) {
    refusals.increment();
    byte[] leaf = chain == null || chain.length == 0 ? null : Tls.encode(chain)[0];
    String who = leaf == null ? "a client without a certificate" : Native.describe(leaf);
    String recorded = leaf == null ? Client.UNIDENTIFIED : who;
    if (record(
        auditOnly ? "would_refuse" : "refused", leaf, recorded, remote, null, null, reason)) {
      LOG.warn(
          "{}REFUSE {}{} : {}", prefix(), who, remote == null ? "" : " from " + remote, reason);
    }
  }

  void connected(Client client) {
    if (client.who != null && !client.isLocal()) {
      record("connected", null, client.identity(), client.remote, null, null, null);
    }
  }

  void disconnected(Client client, String reason) {
    if (client.who != null && !client.isLocal()) {
      record("disconnected", null, client.identity(), client.remote, null, null, reason);
    }
  }

  /** The connection no longer has a right to be open. */
  void closing(Client client, String reason) {
    closures.increment();
    if (auditOnly) {
      record("would_refuse", null, client.identity(), client.remote, null, null, reason);
    }
    LOG.warn("{}CLOSE {} from {} : {}", prefix(), client.identity(), client.remote, reason);
  }

  void decided(Client client, Verdict verdict, Action action, String what) {
    if (!verdict.allowed) {
      denied(client, action, what, verdict.reason, verdict.line);
    } else if (logAllow
        && record(
            "allowed",
            null,
            client.identity(),
            client.remote,
            verb(action),
            what,
            verdict.reason)) {
      LOG.info("{}", verdict.line);
    }
  }

  /** The line must hold no text of the client's that the core has not quoted. */
  void denied(Client client, Action action, String what, String reason, String line) {
    denials.increment();
    if (record(
        auditOnly ? "would_deny" : "denied",
        null,
        client.identity(),
        client.remote,
        verb(action),
        what,
        reason)) {
      LOG.warn("{}{}", prefix(), line);
    }
  }

  /** Under enforcement, a plain name would mean another destination than it does in audit mode. */
  void wouldRename(Client client, Action action, String given, String stored) {
    String reason = "enforcement stores it as " + stored;
    record("would_rename", null, client.identity(), client.remote, verb(action), given, reason);
  }

  /** Reports a denied copy under the broker's own identity, because no client is at fault. */
  void deniedCopy(String broker, String target, Verdict verdict) {
    denials.increment();
    if (record(
        auditOnly ? "would_deny" : "denied", null, broker, null, "WRITE", target, verdict.reason)) {
      LOG.warn("{}{}", prefix(), verdict.line);
    }
  }

  /** A durable subscription did not get a message, because its guest is at a limit. */
  void missed(String holder, ActiveMQDestination topic, String reason) {
    deniedToHolder(
        "LIMIT", holder, topic, "a durable subscription misses messages, since " + reason);
  }

  void endedDurable(String holder, ActiveMQDestination topic, String reason) {
    deniedToHolder("DENY", holder, topic, "a durable subscription is deleted: " + reason);
  }

  private void deniedToHolder(
      String verdict, String holder, ActiveMQDestination topic, String reason) {
    denials.increment();
    String tenant = Objects.toString(Native.holderTenant(holder), Client.UNIDENTIFIED);
    if (record("denied", null, tenant, null, "READ", Client.uri(topic), reason)) {
      LOG.warn("{} for tenant {} : {}", verdict, tenant, reason);
    }
  }

  /** A client has purged or replayed a queue. */
  void changed(Client client, String action, String destination, String outcome) {
    record("changed", null, client.identity(), client.remote, action, destination, outcome);
  }

  void purgedTenant(String broker, String tenant) {
    record("changed", null, broker, null, "purge", null, "tenant " + tenant);
    LOG.info("Tenantry has purged tenant '{}'", tenant);
  }

  void flush() {
    audit.run(Native::auditFlush);
  }

  private static String verb(Action action) {
    return action == Action.READ || action == Action.DELETE ? "READ" : "WRITE";
  }

  private String prefix() {
    return auditOnly ? "(audit mode) " : "";
  }

  private boolean record(
      String kind,
      byte[] leaf,
      String identity,
      String remote,
      String action,
      String destination,
      String reason) {
    return audit.call(
        log -> Native.auditRecord(log, kind, leaf, identity, remote, action, destination, reason));
  }
}
