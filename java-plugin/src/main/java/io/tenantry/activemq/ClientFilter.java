package io.tenantry.activemq;

import java.io.IOException;
import org.apache.activemq.broker.Broker;
import org.apache.activemq.broker.BrokerFilter;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.SuppressReplyException;

/** A link in the broker's chain of filters that needs to know which client sent a command. */
abstract class ClientFilter extends BrokerFilter {
  final Guard guard;

  ClientFilter(Broker next, Guard guard) {
    super(next);
    this.guard = guard;
  }

  /** The client behind a command, or null if the broker itself is acting. */
  final Client client(ConnectionContext context) {
    if (context == null || context.getConnection() == null) {
      return null;
    }
    Client client = guard.client(context);
    if (guard.enforcing && (client == null || client.closedBecause() != null)) {
      // With no reply, a client that fails over repeats the command under its new certificate.
      throw new SuppressReplyException(
          "the connection is closed", new IOException("closed by Tenantry"));
    }
    return client;
  }

  /**
   * The client behind a command, or null if that is the broker or a local client, whom no rule
   * binds.
   */
  final Client restricted(ConnectionContext context) {
    Client client = client(context);
    return client == null || client.isLocal() ? null : client;
  }
}
