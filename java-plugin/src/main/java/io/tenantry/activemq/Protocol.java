package io.tenantry.activemq;

import java.util.Locale;
import org.apache.activemq.transport.Transport;

/**
 * What a connection speaks. For all but OpenWire, an adapter inside the broker writes the commands
 * and chooses their ids.
 */
enum Protocol {
  OPENWIRE,
  STOMP,
  MQTT,
  AMQP;

  /** Goes by the package of the wire format, since a broker need not have the adapters' classes. */
  static Protocol of(Transport transport) {
    Object format = transport.getWireFormat();
    String type = format == null ? "" : format.getClass().getName();
    for (Protocol protocol : values()) {
      if (type.startsWith(
          "org.apache.activemq.transport." + protocol.name().toLowerCase(Locale.ROOT) + ".")) {
        return protocol;
      }
    }
    return OPENWIRE;
  }
}
