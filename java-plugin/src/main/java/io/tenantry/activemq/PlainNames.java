package io.tenantry.activemq;

import io.tenantry.activemq.Naming.Resolved;
import java.io.IOException;
import org.apache.activemq.command.ActiveMQTopic;
import org.apache.activemq.command.ConsumerControl;
import org.apache.activemq.command.ConsumerId;
import org.apache.activemq.command.ConsumerInfo;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.command.MessageDispatch;
import org.apache.activemq.command.MessagePull;
import org.apache.activemq.command.ProducerInfo;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;

/**
 * Resolves the names in a client's commands before the broker sees them, and presents the names in
 * the messages that it is sent. It lies between the broker and the adapter of any protocol.
 *
 * <p>A command is changed in place, because the adapters keep their consumers' commands and look
 * those names up inside the broker. A name that passes unresolved is denied like any foreign name.
 */
final class PlainNames extends TransportFilter {
  private final Guard guard;
  private final Protocol protocol;

  /** Whether a consumer on this transport has ever subscribed with plain names. */
  private volatile boolean presents;

  private boolean knowsMqttSession;

  PlainNames(Transport next, Guard guard) {
    super(next);
    this.guard = guard;
    this.protocol = Protocol.of(next);
  }

  /** The client with this connection id, if it has plain names and is on this transport. */
  private Client plainClient(String connectionId) {
    Client client = guard.client(connectionId);
    return client != null
            && client.naming().isPlain
            && client.connection.getTransport().narrow(PlainNames.class) == this
        ? client
        : null;
  }

  private Client plainClient(ConsumerId consumer) {
    return consumer == null ? null : plainClient(consumer.getConnectionId());
  }

  @Override
  public void onCommand(Object command) {
    if (!guard.hasPolicies()) {
      super.onCommand(command);
    } else if (command instanceof ConsumerInfo) {
      subscribe((ConsumerInfo) command);
    } else {
      resolve(command);
      super.onCommand(command);
    }
  }

  private void resolve(Object command) {
    if (command instanceof Message) {
      Message message = (Message) command;
      Client client =
          message.getProducerId() == null
              ? null
              : plainClient(message.getProducerId().getConnectionId());
      if (client != null) {
        Naming naming = client.naming();
        message.setDestination(naming.resolve(message.getDestination()));
        message.setReplyTo(naming.resolve(message.getReplyTo()));
      }
    } else if (command instanceof MessageAck) {
      MessageAck ack = (MessageAck) command;
      Client client = presents ? plainClient(ack.getConsumerId()) : null;
      if (client != null) {
        ack.setDestination(client.naming().resolve(ack.getDestination()));
      }
    } else if (command instanceof MessagePull) {
      MessagePull pull = (MessagePull) command;
      Client client = plainClient(pull.getConsumerId());
      if (client != null) {
        pull.setDestination(client.naming().resolve(pull.getDestination()));
      }
    } else if (command instanceof ConsumerControl) {
      ConsumerControl control = (ConsumerControl) command;
      Client client = plainClient(control.getConsumerId());
      if (client != null) {
        control.setDestination(client.naming().resolve(control.getDestination()));
      }
    } else if (command instanceof ProducerInfo) {
      ProducerInfo producer = (ProducerInfo) command;
      Client client =
          producer.getProducerId() == null
              ? null
              : plainClient(producer.getProducerId().getConnectionId());
      if (client != null) {
        producer.setDestination(client.naming().resolve(producer.getDestination()));
      }
    } else if (command instanceof DestinationInfo) {
      DestinationInfo order = (DestinationInfo) command;
      Client client =
          order.getConnectionId() == null ? null : plainClient(order.getConnectionId().getValue());
      if (client != null) {
        order.setDestination(client.naming().resolve(order.getDestination()));
      }
    }
  }

  private void subscribe(ConsumerInfo consumer) {
    ConsumerId id = consumer.getConsumerId();
    Client client = consumer.getDestination() == null ? null : plainClient(id);
    if (client == null) {
      super.onCommand(consumer);
      return;
    }
    Naming naming = client.naming();
    Resolved name = naming.lookUp(consumer.getDestination());
    consumer.setSelector(naming.resolveSelector(name.given, consumer.getSelector()));
    consumer.setDestination(naming.resolve(consumer.getDestination()));
    if (protocol == Protocol.MQTT && !knowsMqttSession) {
      knowsMqttSession = true;
      Internals.keyRestoredMqttTopics(
          next, topic -> client.naming().resolve(new ActiveMQTopic(topic)).getPhysicalName());
    }
    // The first message may be dispatched before the broker has finished with the command.
    if (name.isPlain && !client.consumers.open.containsKey(id)) {
      presents = true;
      client.consumers.plain.put(id, name);
    }
    try {
      super.onCommand(consumer);
    } finally {
      if (!client.consumers.open.containsKey(id) && !client.consumers.isDetached(id)) {
        client.consumers.plain.remove(id);
      }
    }
  }

  @Override
  public void oneway(Object command) throws IOException {
    if (command instanceof MessageDispatch) {
      present((MessageDispatch) command);
    }
    super.oneway(command);
  }

  /** The dispatch keeps the stored name, which no application sees and acknowledgements repeat. */
  private void present(MessageDispatch dispatch) throws IOException {
    Message message = dispatch.getMessage();
    if (message == null || !presents && (message.getReplyTo() == null || !guard.hasPolicies())) {
      return;
    }
    Client client = guard.client(dispatch.getConsumerId().getConnectionId());
    if (client == null) {
      return;
    }
    Resolved subscription = client.consumers.plain.get(dispatch.getConsumerId());
    if (subscription != null && protocol == Protocol.OPENWIRE) {
      // OpenWire encodes the shared message once for all of its consumers. So it does for copies.
      message.beforeMarshall(null);
    }
    dispatch.setMessage(
        subscription != null && subscription.isPlainAt(dispatch.getDestination())
            ? Presentation.plain(message, client.naming())
            : Presentation.stored(message, client.naming()));
  }
}
