package io.tenantry.activemq;

import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.util.List;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.TransportConnector;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.network.DemandForwardingBridgeSupport;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.TransportServer;
import org.apache.activemq.transport.vm.VMTransport;

/**
 * Every private member of ActiveMQ's that the plugin needs. A version that lacks one refuses the
 * connection.
 */
final class Internals {
  private Internals() {}

  /** The code at the client's end of an in-process connection. */
  static Object listenerOf(VMTransport transport) {
    Object listener =
        ((VMTransport) get(VMTransport.class, transport, "peer")).getTransportListener();
    while (listener instanceof TransportFilter) {
      listener = ((TransportFilter) listener).getTransportListener();
    }
    return listener;
  }

  /** With {@code populateJMSXUserID}, the broker writes this name over the plugin's stamp. */
  static void setUserName(ConnectionContext context, String name) {
    set(ConnectionContext.class, context, "userName", name);
  }

  /** The MQTT adapter restores sessions and numbers packets by its own copy of the client id. */
  static void setMqttClientId(Transport transport, String id) {
    for (Class<?> type = transport.getClass(); type != null; type = type.getSuperclass()) {
      if (List.of("MQTTTransportFilter", "AbstractMQTTSocket").contains(type.getSimpleName())) {
        Object converter = get(type, transport, "protocolConverter");
        set(converter.getClass(), converter, "clientId", id);
      }
    }
    if (transport instanceof TransportFilter) {
      setMqttClientId(((TransportFilter) transport).getNext(), id);
    }
  }

  /**
   * By default the AMQP adapter hands on the sender's own bytes, so that receivers would not see
   * the stamps.
   */
  static void decodeAmqp(Transport transport) {
    Object format = transport.getWireFormat();
    if (format != null && format.getClass().getSimpleName().equals("AmqpWireFormat")) {
      set(format.getClass(), format, "transformer", "jms");
    }
  }

  /** The bridge that an in-process connection is a half of, or null. */
  static DemandForwardingBridgeSupport bridgeOf(Transport transport) {
    VMTransport half = transport.narrow(VMTransport.class);
    Object listener = half == null ? null : listenerOf(half);
    return listener != null
            && listener.getClass().getEnclosingClass() == DemandForwardingBridgeSupport.class
        ? (DemandForwardingBridgeSupport) get(listener.getClass(), listener, "this$0")
        : null;
  }

  /**
   * Whether a bridge's own lists let it forward from a destination. What it takes and does not
   * forward is stranded.
   */
  static boolean forwards(DemandForwardingBridgeSupport bridge, ActiveMQDestination destination) {
    try {
      Method permits =
          DemandForwardingBridgeSupport.class.getDeclaredMethod(
              "isPermissableDestination", ActiveMQDestination.class);
      permits.setAccessible(true);
      return (Boolean) permits.invoke(bridge, destination);
    } catch (ReflectiveOperationException error) {
      throw unsupported(error);
    }
  }

  /** Null while the connector is stopped, where its own getter would bind the port. */
  static TransportServer serverOf(TransportConnector connector) {
    return (TransportServer) get(TransportConnector.class, connector, "server");
  }

  private static Object get(Class<?> type, Object owner, String name) {
    try {
      return field(type, name).get(owner);
    } catch (ReflectiveOperationException error) {
      throw unsupported(error);
    }
  }

  private static void set(Class<?> type, Object owner, String name, Object value) {
    try {
      field(type, name).set(owner, value);
    } catch (ReflectiveOperationException error) {
      throw unsupported(error);
    }
  }

  private static Field field(Class<?> type, String name) throws NoSuchFieldException {
    Field field = type.getDeclaredField(name);
    field.setAccessible(true);
    return field;
  }

  private static IllegalStateException unsupported(Exception cause) {
    return new IllegalStateException("Tenantry does not support this version of ActiveMQ", cause);
  }
}
