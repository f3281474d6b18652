package io.tenantry.jms;

import io.tenantry.Node;
import javax.net.ssl.SSLContext;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.broker.SslContext;
import org.apache.activemq.transport.Transport;

/**
 * ActiveMQ's connection factory, presenting a node's current leaf at each connect. It works with
 * {@code failover:}.
 */
public final class TenantryConnectionFactory extends ActiveMQConnectionFactory {
  private static final long serialVersionUID = 1L;

  private final transient SslContext tls = new SslContext();

  /** For brokers of the node's own region. */
  public TenantryConnectionFactory(Node node, String brokerUrl) {
    this(node.sslContext(), brokerUrl);
  }

  /** For brokers of the named region. */
  public TenantryConnectionFactory(Node node, String brokerUrl, String brokerRegion) {
    this(node.sslContext(brokerRegion), brokerUrl);
  }

  private TenantryConnectionFactory(SSLContext context, String brokerUrl) {
    super(brokerUrl);
    tls.setSSLContext(context);
  }

  /**
   * It names no JMS type, so that it serves clients of both {@code javax.jms} and {@code
   * jakarta.jms}.
   */
  @Override
  protected Transport createTransport() {
    SslContext before = SslContext.getCurrentSslContext();
    SslContext.setCurrentSslContext(tls);
    try {
      return super.createTransport();
    } catch (Exception jmsException) {
      throw TenantryConnectionFactory.<RuntimeException>unchanged(jmsException);
    } finally {
      SslContext.setCurrentSslContext(before);
    }
  }

  @SuppressWarnings("unchecked")
  private static <T extends Exception> T unchanged(Exception exception) throws T {
    throw (T) exception;
  }
}
