package io.tenantry.activemq;

import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.security.cert.X509Certificate;
import java.util.AbstractSet;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.UnaryOperator;
import org.apache.activemq.DestinationDoesNotExistException;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.TransportConnector;
import org.apache.activemq.broker.region.Destination;
import org.apache.activemq.broker.region.Topic;
import org.apache.activemq.broker.region.policy.RetainedMessageSubscriptionRecoveryPolicy;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.DataStructure;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.TransactionId;
import org.apache.activemq.network.DemandForwardingBridgeSupport;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportAcceptListener;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.TransportServer;
import org.apache.activemq.transport.tcp.TcpTransport;
import org.apache.activemq.transport.vm.VMTransport;
import org.apache.activemq.wireformat.WireFormat;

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
    setInMqttAdapter(transport, "clientId", id);
  }

  /**
   * By default the MQTT adapter acknowledges a message to a topic that starts with "$" and drops
   * it, so the plugin would have no chance to refuse it.
   */
  static void passMqttDollarTopics(Transport transport) {
    setInMqttAdapter(transport, "publishDollarTopics", true);
  }

  /**
   * The MQTT adapter notes each topic that it restores to a session, so that the client does not
   * get its retained message twice. It notes the name as it was given, and looks for the stored
   * one.
   */
  static void keyRestoredMqttTopics(Transport transport, UnaryOperator<String> resolve) {
    Set<String> topics = ConcurrentHashMap.newKeySet();
    Set<String> byStoredName =
        new AbstractSet<>() {
          @Override
          public boolean add(String topic) {
            return topics.add(resolve.apply(topic));
          }

          @Override
          public boolean remove(Object topic) {
            return topics.remove(resolve.apply((String) topic)) || topics.remove(topic);
          }

          @Override
          public Iterator<String> iterator() {
            return topics.iterator();
          }

          @Override
          public int size() {
            return topics.size();
          }
        };
    Object converter = mqttConverter(transport);
    Object strategy = get(converter.getClass(), converter, "subsciptionStrategy");
    for (Class<?> type = strategy.getClass(); type != null; type = type.getSuperclass()) {
      if (type.getSimpleName().equals("AbstractMQTTSubscriptionStrategy")) {
        set(type, strategy, "restoredDurableSubs", byStoredName);
      }
    }
  }

  private static void setInMqttAdapter(Transport transport, String name, Object value) {
    Object converter = mqttConverter(transport);
    if (converter != null) {
      set(converter.getClass(), converter, name, value);
    }
  }

  /** The MQTT adapter of a transport, or null if it speaks another protocol. */
  private static Object mqttConverter(Transport transport) {
    for (Class<?> type = transport.getClass(); type != null; type = type.getSuperclass()) {
      if (List.of("MQTTTransportFilter", "AbstractMQTTSocket").contains(type.getSimpleName())) {
        return get(type, transport, "protocolConverter");
      }
    }
    return transport instanceof TransportFilter
        ? mqttConverter(((TransportFilter) transport).getNext())
        : null;
  }

  /** Puts a filter between another filter and its socket, before either has started. */
  static void insertBelow(TransportFilter upper, TransportFilter inserted) {
    set(TransportFilter.class, upper, "next", inserted);
    inserted.setTransportListener(upper);
  }

  /** Replaces what reads and writes a socket's frames, before it has started. */
  static void setWireFormat(TcpTransport socket, WireFormat format) {
    set(TcpTransport.class, socket, "wireFormat", format);
  }

  /** Replaces the STOMP adapter of a WebSocket that has not started. */
  static void setStompAdapter(Transport socket, Object adapter) {
    set(socket.getClass(), socket, "protocolConverter", adapter);
  }

  /** Has the MQTT adapter of a WebSocket publish its client's will. */
  static void publishMqttWill(Transport socket) {
    Object adapter = get(socket.getClass(), socket, "protocolConverter");
    try {
      adapter.getClass().getMethod("onTransportError").invoke(adapter);
    } catch (ReflectiveOperationException error) {
      throw unsupported(error);
    }
  }

  /**
   * The client's certificates if a transport is AMQP's over a WebSocket, or else null. That adapter
   * looks for them on a TLS socket only.
   */
  static X509Certificate[] amqpWebSocketCertificates(Transport transport) {
    return transport.getClass().getSimpleName().equals("WSTransportProxy")
        ? ((Transport) get(transport.getClass(), transport, "wsTransport")).getPeerCertificates()
        : null;
  }

  /** Jetty's own connector, of a WebSocket server that has started. */
  static Object jettyConnectorOf(TransportServer server) {
    return get(server.getClass(), server, "connector");
  }

  /**
   * Whom a WebSocket server tells of new clients, or null until it has started. Its servlet keeps
   * the listener that the server had at its start.
   */
  static TransportAcceptListener webSocketListenerOf(TransportServer server) {
    Object servlet = get(server.getClass(), server, "servlet");
    return servlet == null
        ? null
        : (TransportAcceptListener) get(servlet.getClass(), servlet, "listener");
  }

  static void setWebSocketListener(TransportServer server, TransportAcceptListener listener) {
    Object servlet = get(server.getClass(), server, "servlet");
    set(servlet.getClass(), servlet, "listener", listener);
  }

  /** The most bytes in a frame from a STOMP or MQTT client. */
  static long maxFrameSize(Transport transport) {
    Object format = transport.getWireFormat();
    return ((Number) get(format.getClass(), format, "maxFrameSize")).longValue();
  }

  static void setMaxFrameSize(Transport transport, long bytes) {
    Object format = transport.getWireFormat();
    // The field is an int for MQTT, and a long for STOMP.
    set(format.getClass(), format, "maxFrameSize", (int) Math.min(bytes, Integer.MAX_VALUE));
  }

  /** The id of the open transaction that a STOMP client calls {@code name}, or null. */
  static TransactionId stompTransaction(Object adapter, String name) {
    Object converter = get(adapter.getClass(), adapter, "protocolConverter");
    return (TransactionId)
        ((Map<?, ?>) get(converter.getClass(), converter, "transactions")).get(name);
  }

  /** The message that a topic retains for later subscribers, or null. */
  static Message retainedBy(Destination destination) {
    Object policy =
        destination instanceof Topic ? ((Topic) destination).getSubscriptionRecoveryPolicy() : null;
    return policy instanceof RetainedMessageSubscriptionRecoveryPolicy
        ? (Message) get(RetainedMessageSubscriptionRecoveryPolicy.class, policy, "retainedMessage")
        : null;
  }

  /**
   * JMS's own exception for a failed commit, from whichever of javax.jms and jakarta.jms the broker
   * uses.
   */
  static Exception transactionRolledBack(String message, Exception cause) {
    Class<?> jms = DestinationDoesNotExistException.class.getSuperclass();
    try {
      Class<?> type =
          Class.forName(
              jms.getPackageName() + ".TransactionRolledBackException", true, jms.getClassLoader());
      Exception rolledBack = (Exception) type.getConstructor(String.class).newInstance(message);
      rolledBack.initCause(cause);
      return rolledBack;
    } catch (ReflectiveOperationException error) {
      throw unsupported(error);
    }
  }

  /**
   * By default the AMQP adapter hands on the sender's own bytes, so that receivers would not see
   * the stamps.
   */
  static void decodeAmqp(Transport transport) {
    Object format = transport.getWireFormat();
    set(format.getClass(), format, "transformer", "jms");
  }

  static void dropRetained(Topic topic) {
    set(
        RetainedMessageSubscriptionRecoveryPolicy.class,
        topic.getSubscriptionRecoveryPolicy(),
        "retainedMessage",
        null);
  }

  /** The network bridge whose local connection this is, or null. */
  static DemandForwardingBridgeSupport bridgeOf(Transport transport) {
    VMTransport half = transport.narrow(VMTransport.class);
    Object listener = half == null ? null : listenerOf(half);
    return listener != null
            && listener.getClass().getEnclosingClass() == DemandForwardingBridgeSupport.class
        ? (DemandForwardingBridgeSupport) get(listener.getClass(), listener, "this$0")
        : null;
  }

  /**
   * Whether a bridge's included and excluded destinations let it forward from this one. A message
   * that is dispatched to the bridge and not forwarded would be stuck there.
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

  /** Hands a bridge an advisory's content, as if the broker at its other end had sent it. */
  static void advise(DemandForwardingBridgeSupport bridge, DataStructure advisory) {
    try {
      Method service =
          DemandForwardingBridgeSupport.class.getDeclaredMethod(
              "serviceRemoteConsumerAdvisory", DataStructure.class);
      service.setAccessible(true);
      service.invoke(bridge, advisory);
    } catch (InvocationTargetException closed) {
      Report.LOG.debug("Tenantry could not reach a bridge, which is closing", closed);
    } catch (ReflectiveOperationException error) {
      bridge.serviceLocalException(unsupported(error));
    }
  }

  /** A connector's server, or null while it is stopped. Its own getter would then bind the port. */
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
    try {
      Field field = type.getDeclaredField(name);
      field.setAccessible(true);
      return field;
    } catch (NoSuchFieldException absent) {
      if (type.getSuperclass() == null) {
        throw absent;
      }
      return field(type.getSuperclass(), name);
    }
  }

  private static IllegalStateException unsupported(Exception cause) {
    return new IllegalStateException("Tenantry does not support this version of ActiveMQ", cause);
  }
}
