package io.tenantry.activemq;

import org.apache.activemq.broker.Connection;
import org.apache.activemq.broker.TransportConnection;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.vm.VMTransport;

/** Where a connection really comes from. Nothing that a client sends enters into it. */
enum Origin {
  /** A listener. */
  SOCKET,
  /** Code in the broker's process that speaks for itself. */
  LOCAL,
  /**
   * Code in the broker's process that speaks for a remote party: half of a bridge, or a proxy
   * connector.
   */
  RELAY;

  static Origin of(Connection connection) {
    VMTransport vm = transport(connection).narrow(VMTransport.class);
    if (vm == null) {
      return SOCKET;
    }
    String type = Internals.listenerOf(vm).getClass().getName();
    return type.startsWith("org.apache.activemq.network.")
            || type.startsWith("org.apache.activemq.proxy.")
        ? RELAY
        : LOCAL;
  }

  static Transport transport(Connection connection) {
    return ((TransportConnection) connection).getTransport();
  }
}
