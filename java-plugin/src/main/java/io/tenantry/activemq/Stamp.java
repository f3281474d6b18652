package io.tenantry.activemq;

import java.io.DataOutputStream;
import java.io.IOException;
import java.util.Map;
import org.apache.activemq.command.Message;
import org.apache.activemq.util.ByteArrayOutputStream;
import org.apache.activemq.util.ByteSequence;
import org.apache.activemq.util.MarshallingSupport;

/** The tenant of a message's destination, ready to be written on messages. */
final class Stamp {
  static final String TENANT = "cresco_tenant";

  /** The sender, in a STOMP bridge's message, since ActiveMQ drops a JMSXUserID header. */
  static final String RELAYED_USER = "tenantry_user";

  private static final String RELAYED_PATH = "tenantry_path";

  /**
   * With it, an AMQP receiver would get the body as a whole message, with stamps of the sender's
   * choice.
   */
  private static final String RAW_AMQP = "JMS_AMQP_NATIVE";

  private static final String USER = "JMSXUserID";

  final String tenant;

  /** The encoded properties of a message that had none. */
  private final byte[] alone;

  Stamp(String tenant) throws IOException {
    this.tenant = tenant;
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    MarshallingSupport.marshalPrimitiveMap(
        Map.<String, Object>of(TENANT, tenant), new DataOutputStream(bytes));
    this.alone = bytes.toByteArray();
  }

  /** Stamps a client's message, over whatever it said. */
  void apply(Message message, String sender) throws IOException {
    message.setUserID(sender);
    if (message.getMarshalledProperties() == null && message.getProperties().isEmpty()) {
      // With both forms at hand, the broker neither decodes nor encodes them.
      message.setProperty(TENANT, tenant);
      message.setMarshalledProperties(new ByteSequence(alone));
      return;
    }
    message.removeProperty(USER);
    message.removeProperty(RELAYED_USER);
    message.removeProperty(RELAYED_PATH);
    message.removeProperty(RAW_AMQP);
    message.setProperty(TENANT, tenant);
  }

  /** Stamps a message from a broker that does not stamp, and so vouches for no sender. */
  void adopt(Message message) throws IOException {
    message.setUserID(null);
    message.removeProperty(USER);
    message.setProperty(TENANT, tenant);
  }
}
