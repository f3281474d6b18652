package io.tenantry.activemq;

import io.tenantry.TenantryException;
import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Principal;
import io.tenantry.internal.Rules;
import io.tenantry.internal.Settings;
import io.tenantry.internal.Settings.Mode;
import java.security.cert.X509Certificate;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.LongConsumer;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ConnectionId;
import org.apache.activemq.command.ConnectionInfo;

/** Admits connections, knows the live ones, and closes those whose certificate no longer holds. */
final class Guard {
  private static final long WATCH_MILLIS = 20;

  private static final long FLUSH_SECONDS = 5;
  private static final List<String> REFUSED_AFTER_HANDSHAKE = List.of("denied", "unavailable");

  final Settings settings;
  final boolean enforcing;

  /** Null if the broker keeps an existing PKI and has no identity directory. */
  final Handle node;

  final Rules rules;
  final Report report;

  /** What a local client's messages carry as their sender. */
  final String ownIdentity;

  final PropertyRules properties;
  final Uplinks uplinks;
  final Replies replies;
  final LinkNames linkNames = new LinkNames(this);
  final StandIns standIns = new StandIns(this);
  final Watches watches = new Watches(this);
  final Journal journal;

  /**
   * The client whose checked message this thread is handling. Whatever the broker does meanwhile
   * under that client's context is the broker's own doing, and is not checked against the client.
   */
  final ThreadLocal<Client> actingFor = new ThreadLocal<>();

  private final Principal local = Principal.local();
  private final Map<String, Client> clients = new ConcurrentHashMap<>();
  private final ScheduledExecutorService watcher = daemonThread("Tenantry watcher");
  private volatile long generation;

  /** How often a renewal has given a connected client other groups. */
  private final AtomicLong regroupings = new AtomicLong();

  private volatile long policyCursor;
  private long watchedSecond;

  Guard(Settings settings, Handle node, Report report, Journal journal) {
    this.settings = settings;
    this.enforcing = settings.mode == Mode.ENFORCE;
    this.node = node;
    this.rules = new Rules(settings, node);
    this.properties = new PropertyRules(rules);
    this.uplinks = new Uplinks(rules);
    this.replies = new Replies(this);
    this.journal = journal;
    this.report = report;
    this.ownIdentity = node == null ? local.identity : node.call(Native::nodeIdentity);
    readPolicy();
  }

  static ScheduledExecutorService daemonThread(String name) {
    ScheduledThreadPoolExecutor executor =
        new ScheduledThreadPoolExecutor(
            1,
            task -> {
              Thread thread = new Thread(task, name);
              thread.setDaemon(true);
              return thread;
            });
    executor.setExecuteExistingDelayedTasksAfterShutdownPolicy(false);
    return executor;
  }

  /**
   * Starts watching. It runs {@code alongside} often, and {@code policyChanged} with the policy
   * cursor when the generation changes.
   */
  void start(Runnable alongside, LongConsumer policyChanged) {
    watcher.scheduleWithFixedDelay(alongside, 0, WATCH_MILLIS, TimeUnit.MILLISECONDS);
    watcher.scheduleWithFixedDelay(
        () -> watch(policyChanged), 0, WATCH_MILLIS, TimeUnit.MILLISECONDS);
    watcher.scheduleWithFixedDelay(report::flush, FLUSH_SECONDS, FLUSH_SECONDS, TimeUnit.SECONDS);
    watcher.scheduleWithFixedDelay(
        rules::expireGrants, FLUSH_SECONDS, FLUSH_SECONDS, TimeUnit.SECONDS);
  }

  void stop() throws InterruptedException {
    watcher.shutdown();
    watcher.awaitTermination(1, TimeUnit.SECONDS);
    report.flush();
    rules.close();
    if (node != null) {
      node.close();
    }
  }

  /** Changes whenever a remembered decision may no longer hold. */
  long generation() {
    return generation;
  }

  /** Whether the broker has its region's tenant policies, and there is at least one. */
  boolean hasPolicies() {
    return policyCursor > 0;
  }

  /** How far the watcher has followed the region's tenant policies. */
  long policyCursor() {
    return policyCursor;
  }

  /** Judges a chain during a handshake. Audit mode reports it once the client has connected. */
  void checkHandshake(X509Certificate[] chain) {
    try {
      if (enforcing) {
        rules.admit(chain);
      }
    } catch (TenantryException refusal) {
      // The certificate itself is good, as with a suspended tenant. TLS could not say why the
      // connection is refused, so that is left to the client's first command.
      if (REFUSED_AFTER_HANDSHAKE.contains(refusal.kind())) {
        return;
      }
      report.refused(chain, null, refusal.getMessage());
      throw refusal;
    }
  }

  static X509Certificate[] chainOf(ConnectionInfo info) {
    return info.getTransportContext() instanceof X509Certificate[]
        ? (X509Certificate[]) info.getTransportContext()
        : null;
  }

  /** Who the client at the other end of a socket is. A certificate outranks a user name. */
  Principal identify(X509Certificate[] chain, String user, String password) {
    return chain != null && chain.length > 0
        ? rules.admit(chain)
        : rules.admitAsserted(Objects.toString(user, ""), Objects.toString(password, ""));
  }

  /**
   * Throws if the connection is refused. In audit mode it is admitted anyway, perhaps with no
   * principal.
   */
  Client admit(ConnectionContext context, ConnectionInfo info) {
    X509Certificate[] chain = chainOf(info);
    Principal who = null;
    try {
      Origin origin = Origin.of(context.getConnection());
      if (origin == Origin.RELAY && chain == null) {
        throw new SecurityException(
            "a network or proxy connector must have the peer's certificate; use"
                + " static:(ssl://host:port), with no failover:");
      }
      Gate gate = Gate.of(context.getConnection());
      String ticket = gate == null ? null : gate.takeTicket();
      if (origin == Origin.LOCAL) {
        who = local;
      } else if (ticket != null && (chain == null || chain.length == 0)) {
        who = rules.admitTicket(ticket, gate.takesTickets());
      } else {
        who = identify(chain, info.getUserName(), info.getPassword());
      }
      if (origin == Origin.SOCKET) {
        Gate.checkPassed(context.getConnection());
      }
    } catch (RuntimeException refusal) {
      refuse(context, info, refusal);
    }
    return new Client(this, context, who);
  }

  /** Reports the refusal, and throws it unless in audit mode. */
  void refuse(ConnectionContext context, ConnectionInfo info, RuntimeException refusal) {
    report.refused(chainOf(info), context.getConnection().getRemoteAddress(), refusal.getMessage());
    if (enforcing) {
      throw new SecurityException(
          "Tenantry refused the connection: " + refusal.getMessage(), refusal);
    }
  }

  void register(Client client) {
    clients.put(client.id, client);
    // The certificate may have been revoked since the admission, when the watcher did not yet know
    // the client.
    recheck(client);
  }

  void unregister(Client client) {
    clients.remove(client.id, client);
  }

  /** The client with this connection id, or null. */
  Client client(String connectionId) {
    return connectionId == null ? null : clients.get(connectionId);
  }

  /** The client that a command came from, or null if it is none that is connected. */
  Client client(ConnectionContext context) {
    ConnectionId id = context.getConnectionId();
    Client client = id == null ? null : client(id.getValue());
    return client != null && client.connection == context.getConnection() ? client : null;
  }

  /**
   * Who made a temporary destination, which ActiveMQ names {@code <connection id>:<number>}, or
   * null.
   */
  Client creatorOf(ActiveMQDestination temporary) {
    String name = temporary.getPhysicalName();
    int colon = name.lastIndexOf(':');
    return colon < 0 || name.contains("*") || name.contains(">") || LinkNames.isLinkName(temporary)
        ? null
        : client(name.substring(0, colon));
  }

  Collection<Client> clients() {
    return clients.values();
  }

  /**
   * The generation is read first, so that a change which arrives meanwhile is seen on the next
   * round.
   */
  private void readPolicy() {
    long current = latestGeneration();
    policyCursor = rules.policyCursor();
    generation = current;
  }

  private long latestGeneration() {
    return node == null ? 0 : node.call(Native::nodeGeneration) + regroupings.get();
  }

  private void watch(LongConsumer policyChanged) {
    long second = System.currentTimeMillis() / 1000;

    boolean changed = latestGeneration() != generation;
    if (changed) {
      readPolicy();
    }
    if (changed || second != watchedSecond) {
      watchedSecond = second;
      for (Client client : clients.values()) {
        Principal who = client.who;
        if (who != null && (changed || Math.min(who.renewsFrom, who.notAfter) <= second)) {
          recheck(client);
        }
      }
    }
    if (changed) {
      policyChanged.accept(policyCursor);
    }
  }

  /** Closes a connection that has lost its right to be open. */
  void recheck(Client client) {
    try {
      if (client.who != null && !client.isLocal()) {
        followRenewal(client);
        rules.recheck(client.who);
      }
    } catch (RuntimeException lapse) {
      client.close(lapse);
    }
  }

  /**
   * Gives a connection the expiry and groups of its holder's newer certificate, if there is one.
   */
  private void followRenewal(Client client) {
    synchronized (client) {
      Principal before = client.who;
      Principal renewed = rules.renewed(before);
      if (renewed != null) {
        client.who = renewed;
        if (!renewed.asHolder().equals(before.asHolder())) {
          regroupings.incrementAndGet();
        }
      }
    }
  }
}
