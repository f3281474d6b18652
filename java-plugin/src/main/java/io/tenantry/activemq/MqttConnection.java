package io.tenantry.activemq;

import java.io.IOException;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.activemq.command.ExceptionResponse;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.Response;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;

/**
 * Closes an MQTT connection when the broker refuses a message that was published at QoS 1 or 2.
 *
 * <p>MQTT 3 has no negative acknowledgement, and ActiveMQ's adapter would acknowledge the message.
 */
final class MqttConnection extends TransportFilter {
  /** The ids of the commands that carry such messages and have had no response yet. */
  private final Set<Integer> unanswered = ConcurrentHashMap.newKeySet();

  private volatile boolean closed;

  MqttConnection(Transport next) {
    super(next);
  }

  @Override
  public void onCommand(Object command) {
    if (command instanceof Message) {
      // Later messages that the client has already sent must not overtake the refused one.
      if (closed) {
        return;
      }
      // The adapter marks a message as persistent exactly if its QoS is above 0.
      Message message = (Message) command;
      if (message.isPersistent() && message.isResponseRequired()) {
        unanswered.add(message.getCommandId());
      }
    }
    super.onCommand(command);
  }

  @Override
  public void oneway(Object command) throws IOException {
    if (command instanceof Response
        && unanswered.remove(((Response) command).getCorrelationId())
        && command instanceof ExceptionResponse) {
      close(((ExceptionResponse) command).getException());
    } else {
      super.oneway(command);
    }
  }

  /** Reports a failure from the socket's end, so that the adapter publishes the client's will. */
  private void close(Throwable refusal) {
    TransportFilter lowest = this;
    while (lowest.getNext() instanceof TransportFilter) {
      lowest = (TransportFilter) lowest.getNext();
    }
    try {
      if (lowest == this) {
        // A WebSocket has no filter below this one, and calls its adapter directly.
        Internals.publishMqttWill(next);
      }
      lowest.onException(new IOException("an MQTT message was refused: " + refusal.getMessage()));
    } finally {
      closed = true;
    }
  }
}
