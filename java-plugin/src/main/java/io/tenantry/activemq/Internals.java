package io.tenantry.activemq;

import java.lang.reflect.Field;
import java.util.List;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.vm.VMTransport;

/**
 * Every private field of ActiveMQ's that the plugin needs. A version that lacks one refuses the
 * connection.
 */
final class Internals {
  private Internals() {}

  /** The client's end of an in-process connection. */
  static VMTransport peerOf(VMTransport transport) {
    return (VMTransport) get(VMTransport.class, transport, "peer");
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

  /** By default the AMQP adapter hands on the sender's own bytes, so that receivers would not see the stamps. */
  static void decodeAmqp(Transport transport) {
    Object format = transport.getWireFormat();
    if (format != null && format.getClass().getSimpleName().equals("AmqpWireFormat")) {
      set(format.getClass(), format, "transformer", "jms");
    }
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
