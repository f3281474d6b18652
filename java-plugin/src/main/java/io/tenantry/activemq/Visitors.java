package io.tenantry.activemq;

import java.io.Closeable;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportServer;
import org.apache.activemq.util.ServiceSupport;

/**
 * The sockets of one connector that takes tickets. Anyone can open one, so until they have logged
 * in they are bounded in number, in time and in the size of a frame.
 */
final class Visitors {
  private static final int MAX_WAITING = 1024;
  private static final int LOGIN_SECONDS = 10;

  /** When too many are waiting, the oldest makes room for a new one only if it is this old. */
  private static final int FAIR_CHANCE_SECONDS = 2;

  /** How long a peer has to close its socket after the broker has closed its WebSocket. */
  private static final int LINGER_SECONDS = 2;

  private static final long FIRST_FRAME_BYTES = 16 << 10;

  /** The MQTT adapter allocates what a packet announces, by default up to 256 MiB. */
  private static final long HOLDER_FRAME_BYTES = 1 << 20;

  private final Map<String, Visitor> byAddress = new ConcurrentHashMap<>();

  /** Those that have not logged in, oldest first. This object's lock guards it. */
  private final Set<Visitor> waiting = new LinkedHashSet<>();

  private volatile Report report;

  /** Starts to count the sockets of a WebSocket server that has started. */
  void watch(TransportServer server, Report report) {
    this.report = report;
    JettySockets.watch(server, this::opened, this::closed);
  }

  private static String key(InetSocketAddress remote) {
    return remote.getAddress().getHostAddress() + ":" + remote.getPort();
  }

  private Visitor opened(InetSocketAddress remote, Closeable socket) {
    Visitor newcomer = new Visitor(key(remote), socket);
    byAddress.put(newcomer.address, newcomer);
    Visitor loser = null;
    synchronized (this) {
      waiting.add(newcomer);
      if (waiting.size() > MAX_WAITING) {
        Visitor oldest = waiting.iterator().next();
        loser = oldest.hasWaited(FAIR_CHANCE_SECONDS) ? oldest : newcomer;
        waiting.remove(loser);
      }
    }
    if (loser != null) {
      loser.turnAway("too many connections are waiting to log in");
    }
    return newcomer;
  }

  private void closed(Visitor visitor) {
    byAddress.remove(visitor.address, visitor);
    stopWaitingFor(visitor);
    Transport transport = visitor.transport;
    if (transport != null && !visitor.loggedIn) {
      // ActiveMQ would keep the connection of a WebSocket that never logged in for 30 seconds more.
      if (transport.getTransportListener() == null) {
        CompletableFuture.delayedExecutor(LINGER_SECONDS, TimeUnit.SECONDS)
            .execute(() -> abandon(transport));
      } else {
        abandon(transport);
      }
    }
  }

  private static void abandon(Transport transport) {
    if (transport.getTransportListener() == null) {
      ServiceSupport.dispose(transport);
    } else {
      transport.getTransportListener().onException(new IOException("closed before logging in"));
    }
  }

  private synchronized void stopWaitingFor(Visitor visitor) {
    waiting.remove(visitor);
  }

  /** Closes the sockets whose time to log in has passed. */
  void expire() {
    List<Visitor> late = new ArrayList<>();
    synchronized (this) {
      waiting.stream().takeWhile(it -> it.hasWaited(LOGIN_SECONDS)).forEach(late::add);
      late.forEach(waiting::remove);
    }
    late.forEach(it -> it.turnAway("it did not log in within " + LOGIN_SECONDS + " seconds"));
  }

  /** The visitor whose socket has become this WebSocket, or null if it must be refused. */
  Visitor upgraded(Transport transport) {
    if (!List.of(Protocol.STOMP, Protocol.MQTT).contains(Protocol.of(transport))) {
      return null;
    }
    Visitor visitor = byAddress.get(transport.getRemoteAddress().replaceAll("^.*//|[\\[\\]]", ""));
    if (visitor != null) {
      visitor.usualFrameBytes = Internals.maxFrameSize(transport);
      Internals.setMaxFrameSize(transport, FIRST_FRAME_BYTES);
      visitor.transport = transport;
    }
    return visitor;
  }

  /** One socket. */
  final class Visitor {
    private final long since = System.nanoTime();
    private final String address;
    private final Closeable socket;

    /** Null until the socket has become a WebSocket. */
    private volatile Transport transport;

    private volatile long usualFrameBytes;
    private volatile boolean loggedIn;

    private Visitor(String address, Closeable socket) {
      this.address = address;
      this.socket = socket;
    }

    private boolean hasWaited(int seconds) {
      return System.nanoTime() - since >= TimeUnit.SECONDS.toNanos(seconds);
    }

    void loggedIn(Client client) {
      loggedIn = true;
      stopWaitingFor(this);
      boolean hasCertificate = client.who != null && !client.who.holdsTicket;
      Internals.setMaxFrameSize(
          transport,
          hasCertificate ? usualFrameBytes : Math.min(usualFrameBytes, HOLDER_FRAME_BYTES));
    }

    /** The broker has closed the WebSocket. Jetty would wait for ever for the peer to agree. */
    void stopped() {
      CompletableFuture.delayedExecutor(LINGER_SECONDS, TimeUnit.SECONDS).execute(this::close);
    }

    private void turnAway(String reason) {
      report.refused(null, address, reason);
      close();
    }

    private void close() {
      try {
        socket.close();
      } catch (IOException | RuntimeException failure) {
        Report.LOG.debug("Tenantry could not close the socket of {}", address, failure);
      }
    }
  }
}
